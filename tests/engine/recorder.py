"""Methods for vLLM's workers, which tell what tilepipe has run there."""

import math
import sys
from contextlib import ExitStack
from unittest.mock import Mock, patch

import torch
from torch.autograd.profiler import profile

import tilepipe


class Recorder:
    def start_recording(self):
        # An eager call of `moe` is no operator, so the profiler misses it.
        self.moe, self.spies = Mock(wraps=tilepipe.moe), ExitStack()
        for name in ("tilepipe._vllm_experts", "tilepipe._vllm_packed_experts"):
            if name in sys.modules:
                self.spies.enter_context(patch(f"{name}.moe", self.moe))
        self.recording = profile(record_shapes=True, use_kineto=True).__enter__()

    def stop_recording(self):
        """The name and token count of each call of tilepipe, and of PyTorch's `linear`."""
        self.recording.__exit__(None, None, None)
        calls = [
            [event.name().split("::")[1], math.prod(event.shapes()[0][:-1])]
            for event in self.recording.kineto_results.events()
            if event.name().startswith(("tilepipe::", "aten::linear"))
        ]
        self.spies.close()
        return calls + [["moe", len(call.args[0])] for call in self.moe.call_args_list]

    def run_padding_rows(self, tokens):
        """Whether the experts add to each of `tokens` rows, of which every second is padding."""
        (experts,) = (each for each in self.get_model().modules() if hasattr(each, "w13_weight"))
        x = torch.ones(tokens, experts.w13_weight.shape[-1], dtype=torch.bfloat16)
        ids = torch.arange(experts.global_num_experts, dtype=torch.int32).repeat(tokens, 1)
        x[1::2], ids[1::2] = torch.nan, -1
        return experts.forward_modular(x, torch.ones(ids.shape), ids).any(-1).tolist()
