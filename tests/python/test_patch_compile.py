"""Under torch.compile, a patched model runs `layer` where that is right and no slower."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tilepipe
from backends import require_decode_kernel
from tilepipe import _core, _layer_fields
from tiny_models import HIDDEN, difference, make_model, random_text, randomize

pytestmark = pytest.mark.slow
PARTS = ("out_proj", "out_norm", "norm", "block_norm", "next_norm")
FIRST, LAST = "out_proj norm next_norm 3", "out_proj norm next_norm 0"
GEMMA = "out_proj out_norm norm block_norm next_norm"


@pytest.fixture(autouse=True)
def _fresh_compiler(_inference):
    torch.compiler.reset()


@pytest.fixture
def device(device):
    if device == "cuda":
        require_decode_kernel()
    return device


@contextlib.contextmanager
def launches():
    """For each operator that reaches the extension: "mlp", or a layer's parts and projections."""
    found, real = [], _core.Call
    names = [each.name for each in _layer_fields.LAYER.schema.first]

    def call(signature, values, options):
        given = dict(zip(names, values, strict=False))
        if len(values) < len(names):
            found.append("mlp")
        else:
            parts = [name for name in PARTS if given[name] is not None]
            found.append(" ".join([*parts, str(len(given["next_proj"]))]))
        return real(signature, values, options)

    with mock.patch.object(_core, "Call", call):
        yield found


def compile_it(model, **keywords):
    return torch.compile(model, **{"backend": "eager", "fullgraph": True} | keywords)


def in_fp32(model):
    reference = copy.deepcopy(model)
    tilepipe.unpatch(reference)
    return reference.float()


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.5}, [FIRST, LAST]),
        ("mistral", {}, [FIRST, LAST]),
        ("qwen2", {}, [FIRST, LAST]),
        ("qwen3", {}, [FIRST, LAST]),
        ("phi3", {}, ["out_proj norm next_norm 1", LAST]),
        ("gemma2", {}, [f"{GEMMA} 3", f"{GEMMA} 0"]),
        ("gemma3_text", {}, [f"{GEMMA} 3", f"{GEMMA} 0"]),
        (
            "olmo2",
            {},
            ["out_proj out_norm block_norm 3", "out_proj out_norm block_norm next_norm 0"],
        ),
        ("granite", {"residual_multiplier": 0.99}, ["mlp", "mlp"]),
        ("starcoder2", {}, ["mlp", "mlp"]),
    ],
)
def test_a_family_is_taken_right_or_left(device, model_type, settings, expected):
    model = make_model(model_type, device, **settings)
    text, reference = random_text(model), in_fp32(model)
    model(text, output_hidden_states=True)  # transformers cannot add its hooks while it is traced.
    tilepipe.patch(model, strict=True)
    with launches() as found:
        ours = compile_it(model)(text, output_hidden_states=True)
    assert found == expected
    theirs = reference(text, output_hidden_states=True)
    assert difference(ours.logits, theirs.logits) < 3e-2
    for pair in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert difference(*pair) < 3e-2


def test_a_merged_fp8_weight_is_halved_ahead_of_the_layer(device):
    model = make_model("phi3", device)
    tilepipe.patch(model, quantize="fp8_tensor")
    text = random_text(model)
    with launches() as found:
        logits = compile_it(model)(text).logits
    assert found == ["out_proj norm next_norm 1", LAST]
    assert difference(logits, in_fp32(model)(text).logits) < 3e-2


def test_generate_compiles_its_steps_to_layers(device):
    model = make_model("llama", device)
    text, reference = random_text(model), in_fp32(model)
    tilepipe.patch(model)
    compilation = transformers.CompileConfig(backend="aot_eager", mode=None, fullgraph=True)
    compilation._compile_all_devices = True
    with launches() as found:
        output = model.generate(
            text,
            max_new_tokens=3,
            cache_implementation="static",
            compile_config=compilation,
            return_dict_in_generate=True,
            output_logits=True,
        )
    assert found == [FIRST, LAST] * 2
    expected = reference(output.sequences[:, :-1]).logits[:, -3:]
    assert difference(torch.stack(output.logits, 1), expected) < 3e-2


class Layer(nn.Module):
    """From attention's output to the next Q and K."""

    def __init__(self):
        super().__init__()
        self.out_proj, self.q, self.k = (nn.Linear(HIDDEN, HIDDEN) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 96), nn.SiLU(), nn.Linear(96, HIDDEN))
        self.norm = LlamaRMSNorm(HIDDEN, 0.25)
        self.next_norm = nn.RMSNorm(HIDDEN, 0.5)
        self.joint = nn.Identity()

    def forward(self, x, residual):
        r = residual + self.out_proj(x)
        r = self.joint(r + self.mlp(self.norm(r)))
        normed = self.next_norm(r)
        return torch.cat([r, self.q(normed), self.k(normed)], -1)


WHOLE = "out_proj norm next_norm 2"


@pytest.fixture
def model(device):
    model = randomize(Layer(), device)
    assert tilepipe.patch(model).patched == ["mlp"]
    return model


def inputs_for(model, *tokens):
    return [torch.randn(*tokens, HIDDEN).to(model.q.weight) for _ in range(2)]


def run_and_check(compiled, model, inputs, limit=1e-2):
    with launches() as found:
        result = compiled(*inputs)
    assert difference(result, in_fp32(model)(*(each.float() for each in inputs))) < limit
    return found


def steer(_module, _inputs, output):
    output[-1:] += 1


def steer_a_view(_module, inputs):
    inputs[0].view(-1).add_(1)


@pytest.mark.parametrize(
    ("name", "hook", "expected"),
    [
        ("out_proj", lambda _, __, y: y * 1.001, "norm next_norm 2"),
        ("norm", lambda _, __, y: y.clamp(-99, 99), "mlp"),
        ("mlp", lambda _, __, y: y * 1.001, "mlp"),
        ("mlp", steer, "mlp"),
        ("joint", steer, "out_proj norm 0"),
        ("next_norm", steer_a_view, "out_proj norm 0"),
        ("q", steer, "out_proj norm next_norm 0"),
        ("k", steer, WHOLE),
    ],
)
def test_a_hook_ends_the_span(model, name, hook, expected):
    module = model.get_submodule(name)
    is_early = hook is steer_a_view
    (module.register_forward_pre_hook if is_early else module.register_forward_hook)(hook)
    assert run_and_check(compile_it(model), model, inputs_for(model, 3)) == [expected]


def test_a_value_that_a_hook_keeps_is_still_made(model):
    kept = []
    model.norm.register_forward_hook(lambda _, __, y: kept.append(y))
    assert run_and_check(compile_it(model), model, inputs_for(model, 3)) == ["mlp"]
    assert difference(*kept) < 1e-2


@pytest.mark.parametrize("case", ["broadcast", "transposed", "fp32 norm", "[in, out]"])
def test_what_layer_would_change_or_copy_is_left(model, case):
    x, residual = inputs_for(model, 2, 3)
    expected = "mlp"
    if case == "broadcast":
        residual = residual[:1]
    elif case == "transposed":
        residual = residual.transpose(0, 1).contiguous().transpose(0, 1)
    elif case == "fp32 norm":
        model.norm.float().register_forward_hook(lambda _, __, y: y.bfloat16())
    else:
        weight = model.out_proj.weight
        weight.data, expected = weight.T.contiguous().T, "norm next_norm 2"
    with launches() as found:
        result = compile_it(model)(x, residual)
    assert found == [expected]
    assert difference(result, model(x, residual)) < 1e-2


@pytest.mark.parametrize(("recipe", "most", "order"), [(None, 64, 1), ("fp8_block", 32, -1)])
def test_a_dynamic_count_has_one_graph_on_each_side_of_the_limit(model, recipe, most, order):
    tilepipe.patch(model, quantize=recipe)
    compiled = compile_it(model, dynamic=True, backend="aot_eager")
    counters.clear()
    for length in [3, most // 2, most // 2 + 1, 50][::order]:
        found = run_and_check(
            compiled, model, inputs_for(model, 2, length), 5e-2 if recipe else 1e-2
        )
        assert found == [WHOLE if 2 * length <= most else "mlp"]
    assert counters["stats"]["unique_graphs"] == 2


def test_a_dynamic_eps_is_followed(model):
    compiled = compile_it(model, dynamic=True)
    for eps in (0.25, 9.0, 0.0):
        model.norm.variance_epsilon = eps
        assert run_and_check(compiled, model, inputs_for(model, 3)) == [WHOLE]


@pytest.mark.parametrize(("bound", "expected"), [(64, WHOLE), (65, "mlp")])
def test_a_marked_count_keeps_its_one_graph(model, bound, expected):
    compiled = compile_it(model)
    counters.clear()
    for tokens in (3, bound):
        inputs = inputs_for(model, tokens)
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 0, min=2, max=bound)
        assert run_and_check(compiled, model, inputs) == [expected]
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"options": tilepipe.Options(kernel="decode")}, "mlp"),
        ({"options": tilepipe.Options(timeout_s=30.0, on_timeout="nan")}, WHOLE),
        ({"quantize": "mxfp8"}, "mlp"),
    ],
)
def test_options_and_formats(model, keywords, expected):
    tilepipe.patch(model, **keywords)
    given = []

    def backend(graph, _inputs):
        given.extend(node.kwargs for node in graph.graph.nodes if "tilepipe" in str(node.target))
        return graph

    assert run_and_check(compile_it(model, backend=backend), model, inputs_for(model, 3)) == [
        expected
    ]
    assert (given[0].get("timeout_s") == 30) == (expected == WHOLE)


@pytest.mark.parametrize(
    ("trained", "expected"), [("out_proj", "mlp"), ("mlp", "mlp"), ("next_norm", "out_proj norm 0")]
)
def test_what_needs_a_gradient_gets_it(model, trained, expected):
    model.requires_grad_(False).get_submodule(trained).requires_grad_()
    inputs, reference = inputs_for(model, 3), in_fp32(model)
    with torch.enable_grad(), launches() as found:
        compile_it(model, backend="aot_eager")(*inputs).square().sum().backward()
        reference(*(each.float() for each in inputs)).square().sum().backward()
    assert found == [expected]
    pairs = zip(
        *(each.get_submodule(trained).parameters() for each in (model, reference)), strict=True
    )
    assert all(difference(ours.grad, theirs.grad) < 3e-2 for ours, theirs in pairs)


def test_only_patched_blocks_and_no_exported_program_are_rewritten(model):
    def by_hand(x, residual):
        r = residual + model.out_proj(x)
        up, _, down = model.mlp
        return r + tilepipe.mlp(model.norm(r), up.weight, down.weight, activation="silu")

    inputs = inputs_for(model, 3)
    exported = torch.export.export(model, tuple(inputs), strict=True).module()
    with launches() as found:
        compile_it(lambda *each: (by_hand(*each), model(*each)))(*inputs)
        exported(*inputs)
    assert found == ["mlp", WHOLE, "mlp"]


def test_inductors_cache_and_a_users_own_pass(model, tmp_path, monkeypatch):
    seen = []

    class Spy(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(n.target) for n in graph.nodes if "tilepipe" in str(n.target))

        def uuid(self):
            return "spy"

    def one_layer(x, residual):
        """It leaves Inductor no kernel to build."""
        r = residual + model.out_proj(x)
        return r + model.mlp(model.norm(r))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    inputs = inputs_for(model, 3)
    for eps in (0.25, 0.25, 9.0):
        model.norm.variance_epsilon = eps
        torch.compiler.reset()
        compiled = torch.compile(one_layer, options={"post_grad_custom_pre_pass": Spy()})
        with launches() as found:
            assert difference(compiled(*inputs), one_layer(*inputs)) < 1e-2
        assert found == ["out_proj norm 0"]
    assert seen == ["tilepipe.layer.default"] * 2  # The second came from the cache.


def test_unpatch_and_a_copy(model):
    compiled, inputs = compile_it(model), inputs_for(model, 3)
    assert run_and_check(compiled, model, inputs) == [WHOLE]
    twin = copy.deepcopy(model)
    randomize(twin, inputs[0].device)
    tilepipe.unpatch(model)
    assert run_and_check(compiled, model, inputs) == []
    assert run_and_check(compile_it(twin), twin, inputs) == [WHOLE]


def patched_blocks(*activations):
    blocks = nn.Sequential(
        *(nn.Sequential(nn.Linear(HIDDEN, 32), f, nn.Linear(32, HIDDEN)) for f in activations)
    )
    randomize(blocks, "cpu")
    assert len(tilepipe.patch(blocks).patched) == len(activations)
    return blocks


def test_equal_blocks_share_the_guards_of_their_proof():
    """Guards run before each call, and on a small model they cost more than `mlp` saves."""

    def guards_of_proofs(count):
        torch.compiler.reset()
        blocks = patched_blocks(*(nn.SiLU() for _ in range(count)))

        def run(x):
            return blocks(x)

        compile_it(run)(torch.randn(3, HIDDEN).bfloat16())
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(run.__code__)
        return sum(
            "EQUALS_MATCH" in g and ".premises" in g for g in str(entry.guard_manager).split("\n")
        )

    assert guards_of_proofs(4) == guards_of_proofs(1) > 0


def test_one_compiled_function_tells_unlike_blocks_apart():
    run, x = compile_it(lambda block, x: block(x)), torch.randn(3, HIDDEN).bfloat16()
    blocks = patched_blocks(nn.GELU(), nn.ReLU(), nn.GELU("tanh"), nn.SiLU())
    for block in blocks:
        assert torch.equal(run(block, x), block(x))
    patched_blocks(nn.SiLU(inplace=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(blocks[0], x), blocks[0](x))
