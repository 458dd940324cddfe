"""The calls under PyTorch's tracers: torch.compile, torch.export, and tensors with no values."""

import contextlib
import dataclasses
import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilepipe
from blocks import assert_close, assert_same_bits, random_mlp, random_values, random_weight
from fp8_blocks import quantized
from operators import (
    PER_TOKEN,
    OperatorCalls,
    compiled,
    each_operation,
    expected_of,
    map_tensors,
    random_block,
    run,
    with_tokens,
)
from tilepipe import _core


def random_groups(device):
    sizes = [(5, 64, 32), (9, 24, 72)]
    inputs = [random_values(m, k, device=device) for m, _, k in sizes]
    return inputs, [random_weight(n, k, device=device) for _, n, k in sizes]


def check_operator(call):
    with OperatorCalls() as recorded:
        call()
    ((operator, arguments, keywords),) = recorded.calls
    assert set(torch.library.opcheck(operator, arguments, keywords).values()) == {"SUCCESS"}
    return operator


@each_operation
@pytest.mark.parametrize("suffix", ["", "_out"], ids=["functional", "out"])
def test_opcheck(device, operation, suffix):
    block = map_tensors(torch.clone, random_block(operation, device, 6))
    out = torch.zeros_like(block["x"]) if suffix else None
    options = tilepipe.Options(max_sms=4)
    operator = check_operator(lambda: run(operation, block, out=out, options=options))
    assert operator.name() == f"tilepipe::{operation}{suffix}"


def test_opcheck_of_grouped_gemm(device):
    inputs, weights = map_tensors(torch.clone, random_groups(device))
    check_operator(lambda: tilepipe.grouped_gemm(inputs, weights))


@each_operation
def test_one_graph_serves_every_token_count(device, operation):
    function = compiled(lambda block: run(operation, block) * 2, device, dynamic=True)
    block = with_tokens(operation, random_block(operation, device, 1), 7)
    function(block)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (2, 64, 130):
            block = with_tokens(operation, block, tokens)
            assert_same_bits(function(block), run(operation, block) * 2)


@each_operation
def test_a_compiled_call_writes_out_in_inference_mode(device, operation):
    function = compiled(lambda block: run(operation, block, out=block["x"]), device)
    with torch.inference_mode():
        block = map_tensors(torch.clone, random_block(operation, device, 6))
        expected = expected_of(block)
        assert function(block) is block["x"]
    assert_close(block["x"], expected)


@pytest.mark.parametrize(
    ("operation", "recipe"), [("mlp", "fp8_block"), ("chain", "mxfp8"), ("moe", "fp8_row")]
)
def test_quantised_weights_compile(device, operation, recipe):
    block = quantized(random_block(operation, device, 6), recipe)
    function = compiled(lambda block: run(operation, block), device)
    assert_same_bits(function(block), run(operation, block))


@pytest.mark.parametrize("writes_out", [False, True], ids=["functional", "out"])
def test_inductor_takes_the_schemas(writes_out):
    """With nothing else in the graph and no search for vector units, it compiles no C++."""
    block, options = random_block("mlp", "cpu", 6), tilepipe.Options(kernel="hopper")
    out = torch.empty_like(block["x"]) if writes_out else None
    function = compiled(tilepipe.mlp, "cpu", backend="inductor", options={"cpp.vec_isa_ok": False})
    assert_same_bits(function(**block, out=out, options=options), tilepipe.mlp(**block))


def test_compiled_groups(device):
    inputs, weights = random_groups(device)
    expected = tilepipe.grouped_gemm(inputs, weights)
    outs = [torch.full_like(each, torch.nan) for each in expected]
    compiled(tilepipe.grouped_gemm, device)(inputs, weights, outs=outs)
    for out, each in zip(outs, expected, strict=True):
        assert_same_bits(out, each)


@pytest.mark.parametrize("made_inside", [False, True])
def test_options_reach_the_call(monkeypatch, made_inside):
    fields = {"scheduler": "static", "kernel": "hopper", "pipelined": False}
    fields |= {"max_sms": 3 + made_inside, "timeout_s": 7.5, "on_timeout": "nan"}
    fields |= {"batch_invariant": True}
    assert list(fields) == [field.name for field in dataclasses.fields(tilepipe.Options)]
    given, block = tilepipe.Options(**fields), random_mlp("cpu", 6)

    def function():
        options = tilepipe.Options(**fields) if made_inside else given
        return tilepipe.mlp(**block, options=options), options

    made, used, make_options, call = {}, [], _core.make_options, _core.Call
    monkeypatch.setattr(
        _core,
        "make_options",
        lambda **got: made.setdefault(make_options(**got), got) and [*made][-1],
    )
    monkeypatch.setattr(_core, "Call", lambda *got: used.append(got[-1]) or call(*got))
    result, options = compiled(function, "cpu")()
    assert [made[each] for each in used] == [fields]
    assert_same_bits(result, tilepipe.mlp(**block, options=options))


def test_the_operators_have_the_default_options():
    arguments = torch.ops.tilepipe.mlp.default._schema.arguments
    defaults = {each.name: each.default_value for each in arguments if each.kwarg_only}
    defaults["kernel"] = defaults.pop("gpu_kernel")
    assert defaults == dataclasses.asdict(tilepipe.Options())


@pytest.mark.parametrize("operation", ["mlp", "moe"])
def test_reduce_overhead_follows_new_input(hopper, operation):
    block = random_block(operation, hopper, 1)
    if operation == "mlp":
        block = random_mlp(hopper, 1, 2688, 1856)
    names = [name for name in PER_TOKEN if name in block]
    function = compiled(
        lambda inputs: run(operation, block | inputs), hopper, mode="reduce-overhead"
    )
    torch._dynamo.utils.counters.clear()
    for tokens in [1, 7, 64] * 4:
        inputs = with_tokens(operation, block, tokens) | {
            "x": torch.randn(tokens, block["x"].size(1), device=hopper).bfloat16()
        }
        inputs = {name: inputs[name] for name in names}
        assert_same_bits(function(inputs), run(operation, block | inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


class Module(torch.nn.Module):
    def __init__(self, operation, block):
        super().__init__()
        self.operation, self.block = operation, block

    def forward(self, inputs):
        return run(self.operation, self.block | inputs, options=tilepipe.Options(max_sms=4))


@pytest.mark.parametrize(("operation", "strict"), [("mlp", False), ("moe", False), ("chain", True)])
def test_an_exported_program_is_saved_and_takes_any_token_count(device, operation, strict):
    def inputs(tokens):
        other = with_tokens(operation, block, tokens)
        return {name: other[name] for name in PER_TOKEN if name in block}

    block = map_tensors(torch.clone, random_block(operation, device, 6))
    module, tokens = Module(operation, block), torch.export.Dim("tokens")
    shapes = ({name: {0: tokens} for name in inputs(6)},)
    program = torch.export.export(module, (inputs(6),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for each in map(inputs, (1, 33)):
        assert_same_bits(loaded(each), module(each))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_of_real_tensors_records_the_call(pre_dispatch):
    block = random_mlp("cpu", 6)
    tracer = make_fx(lambda x: tilepipe.mlp(**block | {"x": x}), pre_dispatch=pre_dispatch)
    traced = tracer(block["x"])
    x = torch.randn_like(block["x"])
    assert_same_bits(traced(x), tilepipe.mlp(**block | {"x": x}))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_launch_that_is_no_operator_refuses_a_tracer(pre_dispatch):
    """The graph would return memory that nothing has written. Other modes are no obstacle."""
    x = random_values(8, 8, device="cpu")
    block = tilepipe.ParallelChain([x], devices=["cpu"], strategy="tensor", max_tokens=8)
    weight = tilepipe.quantize(x, "fp8_row")
    for name, function in {
        "ParallelChain": lambda x: block(x),
        "quantize": lambda x: tilepipe.quantize(x, "fp8_row").scales,
        "dequantize": lambda x: x + weight.dequantize(),
    }.items():
        with pytest.raises(RuntimeError, match=rf"^tilepipe\.{name}: .* cannot record this call"):
            make_fx(function, pre_dispatch=pre_dispatch)(x)
        with OperatorCalls():
            watched = function(x)
        assert torch.equal(watched, function(x))


def test_a_tracer_records_the_gradient_through_fp8_weights():
    """The backward operator dequantises them, out of the tracer's sight."""
    block = quantized(random_mlp("cpu", 6), "fp8_row")

    def gradient(x):
        return torch.autograd.grad(tilepipe.mlp(**block | {"x": x}).sum(), x)[0]

    first, second = (torch.randn_like(block["x"]).requires_grad_() for _ in range(2))
    assert_same_bits(make_fx(gradient)(first)(second), gradient(second))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_refuses_the_call():
    block = random_mlp("cpu", 6)
    with pytest.raises(RuntimeError, match="unsupported input"):
        torch.jit.trace(lambda x: tilepipe.mlp(**block | {"x": x}), block["x"])


@each_operation
@pytest.mark.parametrize("kind", ["meta", "fake", "fake_outside_its_mode"])
def test_tensors_with_no_values_give_the_layout_of_the_result(operation, kind):
    block = map_tensors(torch.clone, random_block(operation, "cpu", 6))
    block |= {
        name: block[name].view(3, 2, -1).transpose(0, 1) for name in PER_TOKEN if name in block
    }
    real, mode = run(operation, block), FakeTensorMode()
    block = map_tensors(
        (lambda each: each.to("meta")) if kind == "meta" else mode.from_tensor, block
    )
    with mode if kind == "fake" else contextlib.nullcontext():
        result = run(operation, block)
    assert (result.shape, result.stride(), result.dtype) == (real.shape, real.stride(), real.dtype)
    assert (type(result), result.device) == (type(block["x"]), block["x"].device)


@each_operation
def test_tensors_with_no_values_are_checked(operation):
    block = random_block(operation, "cpu", 6)
    block = map_tensors(lambda each: each.to("meta"), block | {"out": block["x"]})
    for name in (name for name, value in block.items() if torch.is_tensor(value)):
        with pytest.raises(ValueError, match=rf"tilepipe.{operation}: \S+ is \[.*but must be \["):
            run(operation, block | {name: block[name][..., 1:]})
        with pytest.raises(TypeError, match=f"tilepipe.{operation}: {name} is torch.float64"):
            run(operation, block | {name: block[name].double()})
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        run(operation, block | {"activation": "tanh"})
    for name, value in block.items():
        with pytest.raises(TypeError, match=rf"^tilepipe\.{operation}: {name}\S* is of type dict"):
            run(operation, block | {name: [{}] if isinstance(value, list) else {}})


def test_groups_with_no_values_are_checked():
    inputs, weights = map_tensors(lambda each: each.to("meta"), random_groups("cpu"))
    for changes, error, message in [
        ({"weights": [weights[0], None]}, TypeError, r"weights\[1\] is of type NoneType"),
        ({"outs": [None, None]}, TypeError, r"outs\[0\] is of type NoneType"),
        ({"outs": []}, ValueError, "got 2 inputs and 0 outputs"),
    ]:
        with pytest.raises(error, match=rf"^tilepipe\.grouped_gemm: {message}"):
            tilepipe.grouped_gemm(**{"inputs": inputs, "weights": weights} | changes)


def test_a_parallel_block_is_a_graph_break(recwarn):
    weights = random_mlp("cpu", 6)
    x = weights.pop("x")
    block = tilepipe.ParallelMlp(**weights, devices=["cpu"] * 2, strategy="tensor", max_tokens=8)
    function = compiled(lambda x: block(x * 2) * 2, "cpu", fullgraph=False)
    assert_same_bits(function(x), block(x * 2) * 2)
    assert not [each for each in recwarn if "Dynamo does not know" in str(each.message)]
