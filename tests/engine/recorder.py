"""Methods for vLLM's workers, which tell what tilepipe has run there."""

import math
import sys
from contextlib import ExitStack
from unittest.mock import Mock, patch

import torch
from torch.autograd.profiler import profile
from vllm.distributed import GroupCoordinator

import tilepipe
from tilepipe import _parallel_layer


class Recorder:
    def start_recording(self):
        # An eager call of `moe` is no operator, so the profiler misses it.
        self.moe, self.spies = Mock(wraps=tilepipe.moe), ExitStack()
        for name in ("tilepipe._vllm_experts", "tilepipe._vllm_packed_experts"):
            if name in sys.modules:
                self.spies.enter_context(patch(f"{name}.moe", self.moe))
        self.summed = self._spy(_parallel_layer, "_run")
        self.spread = self._spy(tilepipe.ParallelMoe, "_run_in_group")
        self.all_reduce = self._spy(GroupCoordinator, "_all_reduce_out_place")
        self.recording = profile(record_shapes=True, use_kineto=True).__enter__()

    def _spy(self, owner, name):
        spy = patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
        return self.spies.enter_context(spy)

    def stop_recording(self):
        """The name and token count of each call of tilepipe, and of PyTorch's `linear`."""
        self.recording.__exit__(None, None, None)
        calls = [
            [event.name().split("::")[1], math.prod(event.shapes()[0][:-1])]
            for event in self.recording.kineto_results.events()
            if event.name().startswith(("tilepipe::", "aten::linear"))
            and not event.name().endswith("_layer_in_group")
        ]
        # Its operator takes a list, whose shapes the profiler does not give.
        calls += [["layer_in_group", len(call.args[1])] for call in self.summed.call_args_list]
        calls += [["ParallelMoe", len(call.args[3])] for call in self.spread.call_args_list]
        calls += [["all_reduce", len(call.args[1])] for call in self.all_reduce.call_args_list]
        self.spies.close()
        return calls + [["moe", len(call.args[0])] for call in self.moe.call_args_list]

    def run_padding_rows(self, tokens):
        """Whether the experts add to each of `tokens` rows, of which every second is padding."""
        (experts,) = (each for each in self.get_model().modules() if hasattr(each, "w13_weight"))
        x = torch.ones(tokens, experts.w13_weight.shape[-1], dtype=torch.bfloat16)
        ids = torch.arange(experts.global_num_experts, dtype=torch.int32).repeat(tokens, 1)
        x[1::2], ids[1::2] = torch.nan, -1
        return experts.forward_modular(x, torch.ones(ids.shape), ids).any(-1).tolist()
