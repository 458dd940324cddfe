"""The Python face of parallel blocks: conventions, properties and refusals."""

import copy
import pickle

import pytest
import torch

import tilepipe
from blocks import EXTRAS, poisoned_output, random_chain, random_mlp
from parallel_blocks import (
    STRATEGIES,
    WEIGHT_EXTRAS,
    assert_block_right,
    assert_matches,
    build,
    devices_for,
    weight_arguments,
    with_tokens,
)

TWO_THREADS = {"devices": ["cpu", "cpu"], "strategy": "pipeline", "max_tokens": 16}


@pytest.fixture
def problem(tiled_device):
    return random_mlp(tiled_device, 12, 64, 192, outputs=128, extras=EXTRAS)


@pytest.fixture
def setup(tiled_device):
    return TWO_THREADS | {"devices": devices_for(tiled_device, 2)}


@pytest.fixture
def block(problem, setup):
    return tilepipe.ParallelMlp(**weight_arguments(problem), **setup)


def test_leading_dimensions_are_kept(block, problem):
    x, residual = problem["x"].view(3, 4, 64), problem["residual"].view(3, 4, 128)
    result = block(x, residual)
    assert result.shape == residual.shape
    assert result.is_contiguous()
    assert_matches(result.view(12, 128), problem)
    assert block(x[0, 0]).shape == (128,)
    assert block(x[:0]).shape == (0, 4, 128)

    # No single stride steps from token to token in these.
    out = torch.zeros_like(residual)
    assert block(x[:, 1:3], residual=residual[:, 1:3], out=out[:, 1:3])._base is out
    assert_matches(out[:, 1:3], problem | {"x": x[:, 1:3], "residual": residual[:, 1:3]})
    assert not out[:, ::3].any()


@pytest.mark.parametrize("strategy", ["tensor", "micro_batch"])
@pytest.mark.parametrize("kernel", ["auto", "decode", "hopper", "cublaslt"])
def test_a_block_on_the_cpu_takes_any_kernel_with_few_tokens(strategy, kernel):
    problem = random_mlp("cpu", 8, 256, 2048)
    setup = TWO_THREADS | {"strategy": strategy, "max_tokens": 8}
    options = tilepipe.Options(kernel=kernel)
    block = tilepipe.ParallelMlp(**weight_arguments(problem), **setup, options=options)
    assert_matches(block(problem["x"]), problem)


def test_each_result_is_a_fresh_tensor(block, problem):
    first = block(problem["x"], problem["residual"])
    block(-problem["x"])
    assert_matches(first, problem)


def test_a_block_describes_itself(block, problem):
    assert block.device == problem["x"].device
    assert block.max_tokens == 16
    assert block.choices == [tilepipe.StrategyChoice(16, "pipeline", 1)]
    assert block.fallback_reason is None
    start = "<ParallelMlp 64 -> 192 -> 128 (gated silu, torch.bfloat16) on 2 x "
    assert repr(block).startswith(start)
    assert repr(block).endswith(f"{block.device}: pipeline up to 16 tokens>")


@pytest.mark.parametrize("clone", [pickle.dumps, copy.deepcopy])
def test_a_block_cannot_be_stored(block, clone):
    with pytest.raises(TypeError, match=r"^tilepipe\.ParallelMlp: .* cannot be pickled or copied"):
        clone(block)


def test_a_chain_takes_its_weights_from_any_iterable(tiled_device, setup):
    problem = random_chain(tiled_device, 5, [64, 128, 72], activation="identity")
    block = tilepipe.ParallelChain((weight.clone() for weight in problem["weights"]), **setup)
    assert repr(block).startswith("<ParallelChain 64 -> 128 -> 72 (identity, ")
    assert_matches(block(problem["x"]), problem)


@pytest.mark.parametrize("name", [0, "cuda", "cuda:0", torch.device("cuda", 0)], ids=repr)
def test_the_ways_to_name_a_gpu(hopper, name):
    problem = random_mlp(hopper, 9)
    assert_block_right(build(problem, "pipeline", devices=[name]), problem)
    assert [partition.gpu for partition in tilepipe.partitions(2, name)] == [0, 0]


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_whole_gpus(hopper, strategy):
    count = min(torch.cuda.device_count(), 8) // 2 * 2
    if count < 2:
        pytest.skip("there is only one GPU")
    problem = random_mlp("cuda:1", 300, 1024, 2816, extras=EXTRAS)
    block = build(problem, strategy, devices=[1, 0, *range(2, count)])
    assert_block_right(block, problem)
    assert torch.cuda.current_device() == 0


def test_a_fallback_warns_once(hopper):
    problem = random_mlp(hopper, 9)
    setup = {"devices": devices_for(hopper, 2), "options": tilepipe.Options(kernel="cublaslt")}
    arguments = weight_arguments(problem) | TWO_THREADS | setup
    with pytest.warns(RuntimeWarning, match="kernel is 'cublaslt', so 'tensor' runs") as caught:
        block = tilepipe.ParallelMlp(**arguments)
    assert [warning.filename for warning in caught] == [__file__]
    assert block.choices == [tilepipe.StrategyChoice(16, "tensor", 1)]
    assert_matches(block(problem["x"]), problem)


@pytest.mark.parametrize("name", ["x", "residual", "up", "down_bias"])
def test_backward_raises(problem, setup, name):
    problem[name] = torch.nn.Parameter(problem[name])
    block = tilepipe.ParallelMlp(**weight_arguments(problem), **setup)
    result = block(problem["x"], problem["residual"])
    with pytest.raises(RuntimeError, match=r"tilepipe\.ParallelMlp has no backward pass"):
        (result.sum() + problem[name].sum()).backward()
    with torch.inference_mode():
        assert_matches(block(problem["x"], problem["residual"]), problem)


def test_constants_give_a_constant(block, problem):
    assert not block(problem["x"]).requires_grad


def test_a_bad_call_is_refused_before_any_launch(block, problem):
    x, residual, out = problem["x"], problem["residual"], poisoned_output(problem)
    longer = with_tokens(problem, 17)
    for arguments, error, message in [
        ((None,), TypeError, "x is of type NoneType"),
        ((x.float(),), TypeError, "x is torch.float32, but must be"),
        ((x.half(),), TypeError, "x is torch.float16, but must be torch.bfloat16, like the block"),
        ((x.to("meta"),), ValueError, "x is on meta"),
        ((x[:, 1:], None, out), ValueError, "63.* must .*64"),
        ((longer["x"],), ValueError, "17.*max_tokens.*16"),
        ((x, residual.half(), out), TypeError, "residual is torch.float16 and x is"),
        ((x, residual[1:], out), ValueError, r"residual has the shape \[11, 128\]"),
        ((x, residual[:, 1:], out), ValueError, r"residual is \[12, 127\], but must be \[12, 128"),
        ((x, None, out[:, 1:]), ValueError, r"out is \[12, 127\], but must be \[12, 128\]"),
        ((x, None, out[:1].expand(12, 128)), ValueError, "overlap itself"),
        ((out[:, :64], None, out), ValueError, "overlaps x"),
    ]:
        with pytest.raises(error, match=rf"^tilepipe\.ParallelMlp: .*{message}"):
            block(*arguments)
    assert out.isnan().all()
    assert_matches(block(x, residual, out), problem)


def test_x_must_lie_on_the_device_of_the_block(hopper):
    problem = random_mlp(hopper, 3)
    with pytest.raises(ValueError, match="x is on cpu, but must be on cuda:0"):
        build(problem, "pipeline", 2)(problem["x"].cpu())
    with pytest.raises(ValueError, match="down is on cpu and up is on cuda:0"):
        build(problem | {"down": problem["down"].cpu()}, "pipeline", 2)
    with pytest.raises(ValueError, match="are the CPU and partition 0 of GPU 0"):
        build(problem, "pipeline", devices=["cpu", devices_for(hopper, 2)[0]])


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up": None}, TypeError, "up is of type NoneType"),
        ({"down": zeros(64, 96, dtype=torch.half)}, TypeError, "down is torch.float16 and up is"),
        ({"down": zeros(64, 95)}, ValueError, r"down is \[64, 95\], but must be \[out, 96\]"),
        ({"down": zeros(0, 96), "down_bias": None}, ValueError, "no size may be zero"),
        ({"gate": zeros(95, 64)}, ValueError, r"gate is \[95, 64\], but must be \[96, 64\]"),
        ({"gate": None}, ValueError, "gate_bias was given, but needs a gate"),
        ({"down_bias": zeros(96)}, ValueError, "down_bias has 96 values, but must have 64"),
        ({"activation": "swish"}, ValueError, "swish.*gelu_tanh"),
        ({"strategy": "ring"}, ValueError, "ring.*tensor_pipelined"),
        ({"strategy": None}, TypeError, "strategy is None, but must be a str"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"max_tokens": 1e3}, TypeError, "max_tokens is 1000.0, but must be an int"),
        ({"max_tokens": 2**62}, ValueError, f"max_tokens is {2**62}"),
        ({"max_tokens": 2**70}, ValueError, "must fit in 64 bits"),
        ({"options": {}}, TypeError, "must be an Options"),
        ({"devices": None}, TypeError, "neither devices nor group"),
        ({"devices": "cpu"}, TypeError, "devices is 'cpu', but must be a sequence"),
        ({"devices": []}, ValueError, "0 devices"),
        ({"devices": ["cpu"] * 9}, ValueError, "9 devices"),
        ({"devices": ["cpu"] * 3, "strategy": "hybrid"}, ValueError, "an even number of devices"),
        ({"devices": ["cpu", 1.0]}, TypeError, r"devices\[1\] is 1.0, but must be"),
        ({"devices": [-1]}, ValueError, r"devices\[0\] is -1, but must be at least 0"),
        ({"devices": ["meta"]}, ValueError, "'meta', but must be the CPU or a CUDA device"),
        ({"devices": ["gpu0"]}, ValueError, "'gpu0', but must be the CPU or a CUDA device"),
        ({"devices": None, "group": "world"}, TypeError, "must be a torch.distributed group"),
        ({"group": "world"}, ValueError, "with a group it must hold this rank's one GPU"),
        ({"sharded": True}, ValueError, "sharded is True, but needs a group"),
        ({"sharded": "no"}, TypeError, "sharded is 'no', but must be a bool"),
        ({"share_with": True}, TypeError, "share_with is True, but must be another block"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_block_is_refused(changes, error, message):
    weights = weight_arguments(random_mlp("cpu", 1, 64, 96, extras=WEIGHT_EXTRAS))
    with pytest.raises(error, match=rf"^tilepipe\.ParallelMlp: .*{message}"):
        tilepipe.ParallelMlp(**weights | TWO_THREADS | changes)


def test_a_bad_chain_is_refused():
    first, second = zeros(96, 64), zeros(64, 96)
    for weights, error, message in [
        ([], ValueError, "got 0 weights, but takes 1 to 8"),
        ([first, second] * 5, ValueError, "got 10 weights, but takes 1 to 8"),
        ([first, first], ValueError, r"weights\[1\] is \[96, 64\], but must be \[out, 96\]"),
        ([first, second.half()], TypeError, r"weights\[1\] is torch.float16 and weights\[0\] is"),
        (3, TypeError, "weights is of type int, but must be a sequence of tensors"),
    ]:
        with pytest.raises(error, match=rf"^tilepipe\.ParallelChain: {message}"):
            tilepipe.ParallelChain(weights, **TWO_THREADS)


@pytest.mark.parametrize(
    "changes",
    [{"max_tokens": 32}, {"strategy": "tensor"}, {"devices": ["cpu"] * 3}, {"down": zeros(8, 96)}],
    ids="+".join,
)
def test_only_like_blocks_can_share(changes):
    arguments = weight_arguments(random_mlp("cpu", 1, 64, 96)) | TWO_THREADS
    first = tilepipe.ParallelMlp(**arguments)
    with pytest.raises(ValueError, match=r"^tilepipe\.ParallelMlp: .*share"):
        tilepipe.ParallelMlp(**arguments | changes, share_with=first)


def test_bad_partitions_are_refused():
    for arguments, error, message in [
        ((0,), ValueError, "is 0, but must be at least 1"),
        ((2.0,), TypeError, "n is 2.0, but must be an int"),
        ((2, "cpu"), ValueError, "device is cpu, but must be a GPU"),
        ((2, 99), ValueError, "99"),
    ]:
        with pytest.raises(error, match=message):
            tilepipe.partitions(*arguments)
