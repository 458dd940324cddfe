"""Experts in the command line and the tuner. Checkpoints are compared with transformers."""

import json
import os
import subprocess
from statistics import geometric_mean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tilepipe
from backends import OWN_KERNEL, OWN_KERNELS, SCHEDULERS, require_decode_kernel
from experts import assert_moe_right, random_moe, stacked
from run_verb import HIDDEN, INTERMEDIATE, refusal, relative_error, run_layer
from test_checkpoint_layouts import DECODER, edit_config, save_model
from tilepipe import _testing

SIZES = ["--hidden", 136, "--intermediate", 200, "--activation", "silu"]
BLOCK = [*SIZES, "--gated", "--experts", 6, "--top-k", 2]
ROUTED = DECODER | {"num_hidden_layers": 2, "num_experts_per_tok": 3}
# With 11 experts, the order of their names is not that of their numbers.
MODELS = {
    "MixtralForCausalLM": ROUTED | {"num_local_experts": 11},
    "Qwen3MoeForCausalLM": ROUTED | {"num_experts": 11, "moe_intermediate_size": 24},
    "Qwen3MoeModel": ROUTED
    | {"num_experts": 4, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "OlmoeForCausalLM": ROUTED | {"num_experts": 11},
}


UNKNOWN = {"model_type": "new", "hidden_act": "silu", "num_experts": 8, "num_experts_per_tok": 2}
DESCRIBED = UNKNOWN | {"scoring_func": "softmax", "norm_topk_prob": True}
DESCRIBED |= {"routed_scaling_factor": None, "n_group": None}


def start(cli, *words, **environment):
    command = [cli, *map(str, words), "--json", "-"]
    environment = os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def report_of(cli, *words, **environment):
    process = start(cli, *words, **environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("is_stacked", [False, True], ids=["one_by_one", "stacked"])
@pytest.mark.parametrize("class_name", MODELS)
def test_checkpoint_layouts(cli, tmp_path, class_name, is_stacked):
    block = save_model(
        tmp_path, class_name, MODELS[class_name], save_original_format=not is_stacked
    )
    names = list(load_file(tmp_path / "model.safetensors"))
    assert any("experts.gate_up_proj" in name for name in names) == is_stacked
    x = torch.randn(2, 9, HIDDEN).bfloat16().float()
    y, report = run_layer(cli, tmp_path, 1, x.numpy(), tmp_path)
    assert relative_error(y, block(x).numpy()) < 1e-2
    assert (report["experts"], report["top_k"]) == (len(block.gate.weight), 3)


class TinyMixtral:
    def __init__(self, folder):
        self.folder, self.prefix = folder, "model.layers.0.block_sparse_moe."
        shapes = {"w1": (INTERMEDIATE, HIDDEN), "w2": (HIDDEN, INTERMEDIATE)}
        self.tensors = {"gate.weight": torch.randn(8, HIDDEN)} | {
            f"experts.{expert}.{name}.weight": torch.randn(shape) / 8
            for expert in range(8)
            for name, shape in (shapes | {"w3": shapes["w1"]}).items()
        }
        sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
        (folder / "config.json").write_text(json.dumps({"model_type": "mixtral"} | sizes))

    def save(self):
        named = {self.prefix + name: tensor for name, tensor in self.tensors.items()}
        save_file(named, self.folder / "model.safetensors")
        return self.folder


@pytest.mark.parametrize("tokens", [0, 300])
def test_a_checkpoint_runs_on_either_back_end(cli, tiled_device, tmp_path, tokens):
    x = np.random.default_rng(0).normal(size=(tokens, HIDDEN))
    y, report = run_layer(cli, TinyMixtral(tmp_path).save(), 0, x, tmp_path, device=tiled_device)
    assert y.shape == x.shape
    assert report["passed"]
    assert (report["relative_error"] > 0) == (tokens > 0)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"num_local_experts": 9}, {}, "[8, 48], but config.json implies [9, 48]"),
        ({"num_local_experts": 7}, {}, "experts.7.w1.weight', which the block"),
        ({"num_local_experts": 2049}, {}, "whole number from 1 to 2048"),
        ({"num_experts_per_tok": 9}, {}, "there are only 8 experts"),
        (UNKNOWN, {}, "whose router run does not know"),
        (UNKNOWN | {"scoring_func": "softmax"}, {}, "has no norm_topk_prob"),
        (DESCRIBED | {"n_shared_experts": 1}, {}, "describes a shared expert, but"),
        (DESCRIBED | {"n_group": 3}, {}, "must be a divisor of 8"),
        (DESCRIBED | {"n_group": 8, "topk_group": 1}, {}, "topk_group is 1"),
        (DESCRIBED, {"gate.bias": torch.ones(8)}, "gate.bias', which the block"),
        ({}, {"experts.3.w2.weight": None}, "no tensor 'model.layers.0.block_sparse_moe.experts.3"),
        ({}, {"shared_expert.w1.weight": torch.ones(1)}, "shared_expert.w1.weight', which the"),
        ({}, {"down_proj.weight": torch.ones(1)}, "moe.down_proj.weight', which the block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_is_refused(cli, tmp_path, config, tensors, words):
    model = TinyMixtral(tmp_path)
    model.tensors = {name: v for name, v in (model.tensors | tensors).items() if v is not None}
    edit_config(tmp_path, lambda old: old.update(config))
    assert words in refusal(cli, "--model", model.save())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", *SIZES, "--experts", 4], "requires --top-k"),
        (["run", *SIZES, "--experts", 4, "--top-k", 5], "must not be above --experts"),
        (["run", *BLOCK, "--tokens", 2**30], "too large"),
        (["bench", "--model", "gpt2,olmoe-1b-7b"], "olmoe-1b-7b has experts"),
        (["bench", "--model", "mixtral-8x7b", "--devices", "cpu,cpu"], "only dense blocks"),
        (["bench", *BLOCK, "--kernel", "cublaslt"], "own kernel"),
        (["bench", "--grouped", *BLOCK], "excludes"),
        (["simulate", "--model", "qwen3-30b-a3b", "--strategy", "tensor"], "only dense blocks"),
        (["tune", *BLOCK, "--device", "cpu"], "the device is the CPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flags_are_refused(cli, words, message):
    process = start(cli, *words)
    assert process.returncode in (1, 2)
    assert message in process.stderr


def assert_raced(cell):
    assert list(cell["schedulers"]) == SCHEDULERS
    for lane in cell["schedulers"].values():
        least, mean, most = (lane[f"{each}_busy_us"] for each in ("least", "mean", "most"))
        assert 0 < lane["relative_error"] < 8e-3
        assert 0 <= least <= mean * (1 + 1e-9)
        assert 0 < mean <= most * (1 + 1e-9)
        assert lane["spread"] == pytest.approx((most - least) / mean)


def test_bench_compares_the_schedulers(cli, tiled_device):
    flags = ["--device", tiled_device, "--bias", "--tokens", "1,300", "--rounds", 1]
    cells = report_of(cli, "bench", *BLOCK, *flags)["expert_cells"]
    assert [(cell["tokens"], cell["used_experts"]) for cell in cells] == [(1, 2), (300, 6)]
    for cell in cells:
        assert_raced(cell)
        assert cell["latency_us"] == cell["schedulers"]["dynamic"]["latency_us"]
        flops = cell["tokens"] * 2 * 6 * 136 * 200
        assert cell["tflops"] == pytest.approx(flops / cell["latency_us"] / 1e6)
        assert tiled_device == "cpu" or 0 < cell["floor_us"] < cell["latency_us"]


def test_bench_times_the_kernel_that_a_call_takes_and_trace_one_with_tasks(cli, device, tmp_path):
    if device == "cuda":
        require_decode_kernel()
    block = ["--hidden", 1024, "--intermediate", 384, "--gated", "--experts", 2, "--top-k", 1]
    flags = [
        *block,
        "--activation",
        "silu",
        "--device",
        device,
        "--precision",
        "int4",
        "--tokens",
        3,
    ]
    (cell,) = report_of(cli, "bench", *flags, "--rounds", 1)["expert_cells"]
    assert (cell["backend"], cell["plan"]) == ("gemv", None)
    assert 0 < cell["relative_error"] < cell["error_limit"]
    traced = report_of(cli, "trace", *flags, "--output", tmp_path / "trace.json")
    assert traced["backend"] == ("cpu" if device == "cpu" else "hopper")


def test_bench_of_grouped_gemms(cli, tiled_device):
    report = report_of(cli, "bench", "--grouped", "--device", tiled_device, "--rounds", 1)
    *uneven, uniform = report["workloads"]
    assert len({tuple(each["k"]) for each in uneven}) == 10
    assert {8 * k // each["m"] for each in uneven for k in each["k"]} == {1, 4, 16, 64}
    assert uniform["k"] == [2 * uniform["m"]] * 32
    for each in report["workloads"]:
        assert_raced(each)
    lanes = [each["schedulers"] for each in uneven]
    mean = geometric_mean(s["static"]["latency_us"] / s["dynamic"]["latency_us"] for s in lanes)
    assert report["speedups"]["uneven"]["speedup_over_static"] == pytest.approx(mean)


@pytest.mark.parametrize("flags", [[], ["--no-pipelined"]], ids=["pipelined", "serial"])
def test_trace_shows_all_three_stages(cli, tiled_device, tmp_path, flags):
    flags = [*flags, "--device", tiled_device, "--tokens", 300, "--output", tmp_path / "trace.json"]
    report = report_of(cli, "trace", *BLOCK, *flags)
    assert report["passed"]
    assert sum(report["percent"].values()) == pytest.approx(100)
    *gemms, combine = report["stages"]
    assert [stage["tasks"] >= 6 for stage in gemms] == [True, True]
    assert (combine["tasks"], combine["main_loop_us"]) == (38, 0)  # Eight tokens to a task.
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"main_loop 0", "main_loop 1", "epilogue 2"} <= {event["name"] for event in events}


def test_run_checks_random_experts(cli, tiled_device):
    flags = ["--experts", 3, "--top-k", 3, "--dtype", "fp16", "--device", tiled_device]
    report = report_of(cli, "run", "--hidden", 61, *SIZES[2:], *flags)
    assert 0 < report["relative_error"] < 1e-3


def test_a_later_process_takes_the_winner(cli, hopper, tmp_path):
    cache = {"TILEPIPE_CACHE_DIR": str(tmp_path)}
    (tuned,) = report_of(cli, "tune", *BLOCK, "--tokens", 24, "--budget-s", 0.3, **cache)["cells"]
    assert (tuned["rejected"], tuned["cublaslt_us"]) == ([], None)
    report = report_of(cli, "run", *BLOCK, "--tokens", 24, **cache)
    assert (report["tuned"], report["plan"]) == (True, tuned["choice"])


def test_one_token_is_traced_and_timed_on_the_decode_kernel(cli, tiled_device, tmp_path):
    flags = [*BLOCK, "--device", tiled_device, "--tokens", 1]
    report = report_of(cli, "trace", *flags, "--output", tmp_path / "trace.json")
    assert report["passed"]
    assert len(report["stages"]) == (2 if OWN_KERNEL == "hopper" or tiled_device == "cpu" else 3)
    assert all(stage["tasks"] > 0 for stage in report["stages"])
    (cell,) = report_of(cli, "bench", *flags, "--rounds", 1)["expert_cells"]
    assert_raced(cell)


def test_one_token_takes_the_decode_kernels_winner(hopper):
    block = random_moe(hopper, 1, 832, 448, experts=5, biases=["gate_up_bias"])
    report = tilepipe.tune_moe(**block, budget_s=0.3)
    assert (report.backend, report.rejected) == (OWN_KERNELS[0], [])
    assert _testing.route(**block).tuned
    assert_moe_right(block)


@pytest.mark.parametrize("layout", ["dense", "in_out"])
def test_later_calls_take_the_winner(hopper, layout):
    block = random_moe(hopper, 37, 832, 448, experts=5, biases=["down_bias"])
    block |= {name: stacked(block[name], layout) for name in ("gate_up", "down")}
    assert not _testing.route(**block).tuned
    report = tilepipe.tune_moe(**block, budget_s=0.3)
    assert (report.backend, report.rejected) == (OWN_KERNEL, [])
    assert 0 < report.tuned_us <= report.untuned_us
    assert _testing.route(**block).tuned
    assert not _testing.route(**block, options=tilepipe.Options(max_sms=8)).tuned
    assert_moe_right(block)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "the device is the CPU"),
        ({"top_k": 0}, "neither may be zero"),
        ({"intermediate": 0}, "no size may be zero"),
        ({"options": tilepipe.Options(kernel="cublaslt")}, "own kernel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_tuned_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        tilepipe.tune_moe(**random_moe("cpu", 4, **keywords))
