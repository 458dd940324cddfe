"""Where tilepipe would be slower or wrong, vLLM's own path runs, and a line says why."""

import os
import subprocess
import sys

import pytest

from engines import PROMPTS, SETTINGS, operations_of, start, tokens_of

FEW_AND_MANY = [PROMPTS[0], PROMPTS[-1]]


def line_of_an_idle_plugin(model, **options):
    with start(model, **options) as engine:
        _, (calls,) = engine.run(FEW_AND_MANY)
    assert calls
    assert not operations_of(calls)
    (line,) = engine.lines
    return line


def test_installing_it_changes_nothing(checkpoint):
    with start(checkpoint("glm4_moe"), plugin=False) as engine:
        _, (calls,) = engine.run(FEW_AND_MANY)
        config = engine.llm.llm_engine.vllm_config
    assert (engine.lines, operations_of(calls)) == ([], set())
    assert config.compilation_config.compile_ranges_endpoints == [96]
    assert config.additional_config == {"tilepipe": SETTINGS}


def test_the_entry_point_imports_nothing_unless_it_is_named():
    script = "import sys, _tilepipe_vllm as p; p.register(); sys.exit('tilepipe' in sys.modules)"
    environment = os.environ | {"VLLM_PLUGINS": "tilepipe_other"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {}}, "it is only faster on Hopper, not on the cpu"),
        ({"settings": SETTINGS | {"dense_max": 8}}, "may only be dense_max_tokens (int)"),
        ({"settings": SETTINGS | {"dense_max_tokens": "8"}}, "may only be dense_max_tokens (int)"),
        ({"dtype": "float32"}, "the model is torch.float32"),
        ({"enable_lora": True}, "LoRA is enabled"),
        ({}, "2 dense blocks: left to vLLM, as it does not compile this model piecewise"),
    ],
    ids=["cpu", "unknown-setting", "setting-of-another-type", "fp32", "lora", "eager"],
)
def test_an_engine_that_it_cannot_serve(options, reason, checkpoint):
    assert reason in line_of_an_idle_plugin(checkpoint("qwen3"), enforce_eager=True, **options)


def test_breakable_graphs_leave_nothing_to_rewrite(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    assert "VLLM_USE_BREAKABLE_CUDAGRAPH=0" in line_of_an_idle_plugin(checkpoint("qwen3"))


def test_another_release(checkpoint, monkeypatch):
    monkeypatch.setattr("vllm.__version_tuple__", (0, 99, 0))
    line = line_of_an_idle_plugin(checkpoint("qwen3_moe"), enforce_eager=True)
    assert line.startswith("tilepipe: steps aside, as it fits vLLM 0.36")


def test_a_hook_that_is_missing(checkpoint, monkeypatch):
    monkeypatch.delitem(sys.modules, "tilepipe._vllm_graphs", raising=False)
    monkeypatch.delattr("vllm.compilation.backends.VllmBackend")
    line = line_of_an_idle_plugin(checkpoint("qwen3_moe"), enforce_eager=True)
    assert "steps aside, as trying it raised ImportError" in line


def test_kernels_that_read_the_weights_in_another_order(checkpoint, monkeypatch):
    """Nothing but the comparison can notice: every shape and type is as usual."""
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    gated, experts = SiluAndMul.forward_native, cpu_moe.cpu_fused_moe

    def reordered(out, x, gate_up, *rest):
        experts(out, x, gate_up.flip(1), *rest)

    monkeypatch.setattr(SiluAndMul, "forward_native", staticmethod(lambda x: gated(x.flip(-1))))
    monkeypatch.setattr(cpu_moe, "cpu_fused_moe", reordered)
    line = line_of_an_idle_plugin(checkpoint("glm4_moe"))
    assert "1 dense block: left to vLLM, as the result differs from the engine's by" in line
    assert "1 expert layer: left to vLLM, as the result differs from the engine's by" in line


def test_the_limits_are_settings(checkpoint):
    settings = SETTINGS | {"dense_max_tokens": 2, "experts_min_tokens": 8192}
    with start(checkpoint("glm4_moe"), settings=settings) as engine:
        _, (calls,) = engine.run(FEW_AND_MANY)
    assert (operations_of(calls), tokens_of(calls, "layer").keys()) == ({"layer"}, {1, 2})
    assert "expert layer: left to vLLM, as no batch reaches 8192 tokens" in engine.lines[0]
