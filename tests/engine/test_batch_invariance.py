"""With vLLM's switch, tilepipe takes every token count and keeps a row's bits."""

import pytest

from engines import largest_difference, start, tokens_of


@pytest.fixture
def switch_on(monkeypatch):
    def switch():
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        # vLLM's own kernels for it need a GPU.
        module = "vllm.model_executor.determinism.batch_invariant"
        monkeypatch.setattr(f"{module}.init_batch_invariance", lambda *_: None)
        backend = "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"
        monkeypatch.setattr(f"{backend}.supports_batch_invariance", lambda *_: True)
        experts = "vllm.model_executor.layers.fused_moe.experts.cpu_moe.CPUUnquantizedExperts"
        monkeypatch.setattr(f"{experts}._supports_batch_invariance", staticmethod(lambda: True))

    return switch


def test_every_call_is_ours_and_invariant(checkpoint, stock, switch_on, monkeypatch):
    from tilepipe import _library, _vllm_experts

    expected = stock(checkpoint("glm4_moe"))
    switch_on()
    with start(checkpoint("glm4_moe")) as engine:
        asked, lowered, moe = [], _library._lowered, _vllm_experts.moe

        def note_operator(**options):
            asked.append(options.get("batch_invariant"))
            return lowered(**options)

        def note_moe(*arguments, **keywords):
            asked.append(keywords["options"].batch_invariant)
            return moe(*arguments, **keywords)

        monkeypatch.setattr(_library, "_lowered", note_operator)
        monkeypatch.setattr("tilepipe.moe", note_moe)  # The recorder passes each call on to it.
        answers, (calls,) = engine.run()
    assert engine.lines == [
        "tilepipe: 1 dense block: `layer` up to 96 tokens; 1 expert layer: `moe` from 1 token"
    ]
    assert tokens_of(calls, "layer") == tokens_of(calls, "moe")
    assert {1, 65, 96} <= tokens_of(calls, "layer").keys()
    assert asked == [True] * 2 * sum(tokens_of(calls, "layer").values())
    assert largest_difference(answers, expected) < 0.04
