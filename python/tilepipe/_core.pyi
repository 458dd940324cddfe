from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torch import Tensor, dtype

from tilepipe._quantized_tensor import QuantizedTensor

class RecipeTraits(TypedDict):
    bits: int
    block: tuple[int | None, int | None]  # None stands for all rows, or all columns.
    scale_dtype: dtype
    quantizes_activations: bool
    has_transpose: bool
    has_zero_points: bool
    has_global_scale: bool

version: str
default_tune_budget_s: float
max_layers: int
recipes: dict[str, RecipeTraits]
activations: tuple[str, ...]
testing: Any  # For tilepipe._testing alone.

class Options: ...

class Signature:
    def __init__(self, operation: str, names: Sequence[str]) -> None: ...

class Call:
    def __init__(self, signature: Signature, values: tuple[Any, ...], options: Options) -> None: ...
    def differentiable(self, result: int) -> list[Tensor]: ...
    def workspace_size(self) -> int: ...
    def run(self) -> Any: ...

def run_or_lower(signature: Signature, values: tuple[Any, ...], options: Options) -> Any: ...
def make_options(**fields: Any) -> Options: ...
def check() -> None: ...
def tune(call: Call, budget_s: float) -> dict[str, Any]: ...
def quantize(
    weight: Tensor, out: QuantizedTensor, transposed: QuantizedTensor | None = None
) -> None: ...
def dequantize(weight: QuantizedTensor, out: Tensor) -> None: ...
def activation_gradient(
    activation: str, up: Tensor, gate: Tensor | None, hidden: Tensor, wants_hidden: bool
) -> None: ...

class Partition:
    @property
    def gpu(self) -> int: ...
    @property
    def index(self) -> int: ...
    @property
    def sms(self) -> int: ...

class Group:
    def __init__(
        self, rank: int, size: int, gpu: int, all_gather: Callable[[bytes], bytes], timeout_s: float
    ) -> None: ...

class Block:
    gpu: int
    choices: list[tuple[int, str, int]]
    fallback_reason: str
    weight_bytes: list[int]
    def note_refusal(self) -> None: ...

class BlockCall:
    differentiable: list[Tensor]
    def __init__(
        self, block: Block, x: Tensor, residual: Tensor | None, out: Tensor | None
    ) -> None: ...
    def run(self) -> Tensor: ...

def partitions(count: int, gpu: int) -> list[Partition]: ...
def build_block(signature: Signature, values: tuple[Any, ...]) -> Block: ...
