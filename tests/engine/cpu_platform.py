"""A vLLM plugin for the tests: it makes the GPU wheel run on a CPU, and compile as for a GPU."""

import functools
import gc
import logging
import os
from pathlib import Path

import torch

import cpu_kernels


def _supply_kernels():
    from vllm import _cpu_ops
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    import cpu_four_bit

    for kernel in cpu_kernels.BY_NAME:
        assert hasattr(_cpu_ops, kernel.__name__)
        setattr(_cpu_ops, kernel.__name__, kernel)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    torch.ops._C.static_scaled_fp8_quant = cpu_kernels.static_scaled_fp8_quant
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native

    # Weights keep the layouts that a GPU's Triton and CUTLASS kernels read.
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight
    cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda *weights: weights
    cpu_moe.cpu_fused_moe = cpu_kernels.cpu_fused_moe
    cpu_moe.fused_experts_cpu = cpu_kernels.fused_experts_cpu
    cpu_moe.CPUExpertsFp8.is_supported_config = staticmethod(lambda *_: (True, None))
    CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))
    CPUFp8BlockLinearKernel.process_weights_after_loading = lambda *_: None
    CPUFp8BlockLinearKernel.apply_weights = cpu_kernels.block_scaled_linear
    cpu_four_bit.supply()

    # Under expert parallelism, a kernel is given the router's ids and a map to its own.
    apply = cpu_moe.CPUUnquantizedExperts.apply

    def apply_mapped(self, **call):
        if call["expert_map"] is not None:
            call["topk_ids"] = call["expert_map"][call["topk_ids"]]
        return apply(self, **call)

    cpu_moe.CPUUnquantizedExperts.apply = apply_mapped
    cpu_moe.CPUUnquantizedExperts._supports_parallel_config = staticmethod(lambda _: True)


def _compile_as_for_a_gpu():
    """Piecewise, with norms, experts and collectives as opaque operators."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    update, all_reduce = CpuPlatform.check_and_update_config, CpuCommunicator.all_reduce

    def keep_compilation(config):
        compilation = config.compilation_config
        mode, compilation.mode = compilation.mode, CompilationMode.NONE
        update(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # A new Python takes ten seconds.
        compilation.mode = mode
        compilation.ir_enable_torch_wrap = mode == CompilationMode.VLLM_COMPILE
        compilation.compile_sizes = compilation.compile_sizes or []
        # These fusions have no kernels for a CPU.
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False

    CpuPlatform.check_and_update_config = staticmethod(keep_compilation)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It only looks for GPU kernels.
    # Only this architecture's model runner needs no Triton.
    CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    CpuPlatform.use_custom_op_collectives = staticmethod(lambda: True)
    CpuCommunicator.all_reduce = lambda self, tensor: all_reduce(self, tensor.clone())
    MoERunner._select_forward = lambda self: (
        torch.ops.vllm.moe_forward
        if self.shared_experts is None
        else torch.ops.vllm.moe_forward_shared
    )


def _supply_exchanges():
    """What data-parallel ranks need to share experts."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def gather(self, rows, dim=0, sizes=None):
        if not torch.is_tensor(rows):
            return [gather(self, each) for each in rows]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, rows.clone(), self.cpu_group)
        return torch.cat(parts)

    def scatter(self, rows, dim=0, sizes=None):
        total = gather(self, rows[None]).sum(0)
        return total.split(sizes or len(rows) // self.world_size)[self.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather, scatter


def _save_time():
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.simple_compile_backend = "eager"  # For small functions, such as the sampler's.

    # Only now, as it imports those functions.
    from vllm.model_executor.models import registry

    # vLLM would start a Python for each architecture, and walk its whole heap at every turn.
    registry._run_in_subprocess = lambda function: function()
    gc.collect = lambda *_: 0
    gc.disable()


def slowed(measure, is_slow):
    """A CPU's times say nothing, so each is taken and then outweighed."""
    return lambda call, *rest, **more: measure(call, *rest, **more) + 1e9 * is_slow(call)


def _let_exchange_win(winner):
    """Data-parallel workers are spawned, so they inherit nothing but the environment."""
    from tilepipe import ParallelMoe, _vllm_spread

    _vllm_spread.slowest_us = slowed(
        _vllm_spread.slowest_us,
        lambda call: isinstance(call.func, ParallelMoe) != (winner == "tilepipe"),
    )


def _keep_line(record):
    """Where the tests read the plugin's lines from every process."""
    with Path(os.environ["PLUGIN_LOG"]).open("a") as log:
        log.write(record.getMessage() + "\n")
    return True


@functools.cache
def register():
    _save_time()
    _compile_as_for_a_gpu()
    _supply_kernels()
    _supply_exchanges()
    if winner := os.getenv("FASTER_EXCHANGE"):
        _let_exchange_win(winner)
    # A filter, unlike a handler, outlasts vLLM's set-up of logging.
    logging.getLogger("vllm.tilepipe").addFilter(_keep_line)
