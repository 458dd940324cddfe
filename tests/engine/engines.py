"""Starts vLLM within the tests' process, with or without the plugin."""

import os
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from checkpoints import VOCABULARY

NEW_TOKENS, TOP = 3, 20
EXPERTS_MIN_TOKENS = 80
SETTINGS = {
    "allow_cpu": True,
    "dense_prefill_min_tokens": 0,
    "summed_max_tokens": 0,
    "expert_layer_max_tokens": 0,
    "expert_layer_fp8_max_tokens": 0,
    "experts_min_tokens": EXPERTS_MIN_TOKENS,
    "experts_fp8_min_tokens": EXPERTS_MIN_TOKENS,
}
OPTIONS = {
    "max_model_len": 192,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": False,
    "worker_extension_cls": "recorder.Recorder",
    "kernel_config": {"enable_jit_warmup": False},
    # Dynamo, the pieces and their ranges, but not Inductor, which takes most of the time.
    "compilation_config": {"mode": 3, "backend": "eager"},
}
# Batches on both sides of each limit. The last is a prefill in two chunks.
PROMPTS = [
    [random.Random(length).choices(range(VOCABULARY), k=length) for length in batch]
    for batch in ([5, 9], [32], [33], [64], [65], [79], [80], [96 + 20])
]


class Engine:
    def __init__(self, llm, lines):
        self.llm, self.lines = llm, lines

    def run(self, prompts=PROMPTS):
        """The likeliest tokens' log-probabilities after each prompt, and each rank's calls."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=TOP, ignore_eos=True)
        self.llm.collective_rpc("start_recording")
        answers = []
        for batch in prompts:
            for request in self.llm.generate(batch, greedy, use_tqdm=False):
                (output,) = request.outputs
                steps = [{t: each.logprob for t, each in step.items()} for step in output.logprobs]
                answers.append(list(zip(output.token_ids, steps, strict=True)))
        return answers, [Counter(map(tuple, c)) for c in self.llm.collective_rpc("stop_recording")]


@contextmanager
def start(model, *, plugin=True, settings=SETTINGS, **options):
    """Without `plugin`, tilepipe is installed but not asked for."""
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.worker.worker_base import WorkerBase

    log = Path(os.environ["PLUGIN_LOG"])
    log.write_text("")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        stack.callback(cleanup_dist_env_and_memory)
        # vLLM loads its plugins again, and ours is detached afterwards.
        patch.setattr("vllm.plugins.plugins_loaded", False)
        patch.setattr(WorkerBase, "__init__", WorkerBase.__init__)
        vllm.envs.disable_envs_cache()
        patch.delenv("VLLM_PLUGINS", raising=False)
        if plugin:
            patch.setenv("VLLM_PLUGINS", "cpu_platform,tilepipe")
        llm = vllm.LLM(
            model,
            skip_tokenizer_init=True,
            additional_config={"tilepipe": settings},
            **OPTIONS | options,
        )
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield Engine(llm, log.read_text().splitlines())


def largest_difference(ours, theirs):
    """The worst step's mean difference of log-probabilities, while both chose the same tokens."""
    differences = []
    for steps in zip(ours, theirs, strict=True):
        for (our_token, our), (their_token, their) in zip(*steps, strict=True):
            common = our.keys() & their.keys()
            assert len(common) >= TOP // 2
            differences.append(sum(abs(our[each] - their[each]) for each in common) / len(common))
            if our_token != their_token:
                break
    assert len(differences) > len(ours), "no decoding step was compared"
    return torch.tensor(differences).max().item()  # Unlike max(), it keeps a NaN.


def tokens_of(calls, operation):
    """How often it ran, for each token count."""
    return {tokens: count for (name, tokens), count in calls.items() if name == operation}


def operations_of(calls):
    return {name for name, _ in calls} - {"linear", "all_reduce"}
