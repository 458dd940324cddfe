"""The dense and expert layers of large models, pipelined tile by tile, on PyTorch tensors.

A call runs where its tensors lie: GPU tensors on the GPU, CPU tensors on the CPU back end.
"""

# Importing torch first lets the extension share the CUDA libraries that torch has loaded.
import torch as _torch  # noqa: F401

from tilepipe import _flops
from tilepipe._core import Partition
from tilepipe._core import version as __version__
from tilepipe._devices import partitions
from tilepipe._experts import grouped_gemm, moe, moe_workspace_size
from tilepipe._layer import layer
from tilepipe._operations import chain, check, mlp
from tilepipe._options import Options
from tilepipe._parallel import ParallelChain, ParallelMlp, StrategyChoice
from tilepipe._parallel_moe import ParallelMoe
from tilepipe._parts import Linear, Mlp, Moe, Norm, Router
from tilepipe._patch import patch, unpatch
from tilepipe._patch_report import PatchReport
from tilepipe._quantize import quantize, quantize_with_transpose
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._tuning import TuneReport, tune, tune_chain, tune_layer, tune_moe

_flops.register()

__all__ = [
    "Linear",
    "Mlp",
    "Moe",
    "Norm",
    "Options",
    "ParallelChain",
    "ParallelMlp",
    "ParallelMoe",
    "Partition",
    "PatchReport",
    "QuantizedTensor",
    "Router",
    "StrategyChoice",
    "TuneReport",
    "__version__",
    "chain",
    "check",
    "grouped_gemm",
    "layer",
    "mlp",
    "moe",
    "moe_workspace_size",
    "partitions",
    "patch",
    "quantize",
    "quantize_with_transpose",
    "tune",
    "tune_chain",
    "tune_layer",
    "tune_moe",
    "unpatch",
]
