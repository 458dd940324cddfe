"""Prints the time and the memory of a gated block's forward and backward pass on a GPU.

    python scripts/training_cost.py [--tokens 16384 --hidden 4096 --intermediate 14336]

The ways to train it take turns, so that each meets the same clocks.
"""

import argparse
import gc
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from check_simulator import table
from torch import Tensor
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

import tilepipe

Forward = Callable[..., Tensor]
STEPS_IN_A_TURN = 3


def plain(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def recomputing(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return tilepipe.mlp(x, up, down, gate=gate, activation="silu")


WAYS: dict[str, Forward] = {
    "PyTorch": plain,
    "`torch.utils.checkpoint`": partial(checkpoint, plain, use_reentrant=False),
    "`tilepipe.mlp`": recomputing,
}


def live_bytes() -> int:
    """Garbage that was collected in mid-measurement would count as a saving."""
    gc.collect()
    return torch.cuda.memory_allocated()


class Problem:
    def __init__(self, tokens: int, hidden: int, intermediate: int, frozen: bool = False) -> None:
        def random(rows: int, columns: int, scale: float = 1.0) -> Tensor:
            return (torch.randn(rows, columns, device="cuda") * scale).bfloat16()

        shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
        weights = [random(rows, columns, columns**-0.5) for rows, columns in shapes]
        self.inputs = [random(tokens, hidden), *weights]
        self.leaves = [each.requires_grad_() for each in self.inputs[: 1 if frozen else None]]
        self.output_gradient = random(tokens, hidden)

    def step(self, forward: Forward) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(*self.inputs), self.leaves, self.output_gradient)

    def kept_bytes(self, forward: Forward) -> int:
        """What the forward pass leaves for the backward one, beside its result."""
        before = live_bytes()
        result = forward(*self.inputs)
        return torch.cuda.memory_allocated() - before - result.nbytes

    def peak_bytes(self, forward: Forward) -> int:
        """All that a step allocates, its result and its gradients too."""
        self.step(forward)  # cuBLAS allocates its own workspace once.
        before = live_bytes()
        torch.cuda.reset_peak_memory_stats()
        self.step(forward)
        return torch.cuda.max_memory_allocated() - before

    def milliseconds(self, forward: Forward) -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        self.step(forward)
        start.record()
        for _ in range(STEPS_IN_A_TURN):
            self.step(forward)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / STEPS_IN_A_TURN

    def errors(self, forward: Forward) -> list[float]:
        """The norm of each gradient's error over that of its FP32 value."""
        wide = [each.detach().float().requires_grad_(each.requires_grad) for each in self.inputs]
        leaves = wide[: len(self.leaves)]
        expected = torch.autograd.grad(plain(*wide), leaves, self.output_gradient.float())
        pairs = zip(self.step(forward), expected, strict=True)
        return [float((found - exact).norm() / exact.norm()) for found, exact in pairs]


def compare(problem: Problem, ways: dict[str, Forward], rounds: int) -> str:
    times: dict[str, list[float]] = {name: [] for name in ways}
    names = list(ways)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(problem.milliseconds(ways[name]))
    rows = [
        [
            name,
            f"{statistics.median(times[name]):.2f}",
            f"{min(times[name]):.2f} to {max(times[name]):.2f}",
            problem.kept_bytes(forward) >> 20,
            problem.peak_bytes(forward) >> 20,
            f"{max(problem.errors(forward)):.2%}",
        ]
        for name, forward in ways.items()
    ]
    return table(["", "Median, ms", "Range, ms", "Kept, MiB", "Peak, MiB", "Worst error"], rows)


def main() -> None:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    defaults = {"tokens": 16384, "hidden": 4096, "intermediate": 14336, "rounds": 15}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--frozen", action="store_true", help="only x has a gradient")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    problem = Problem(given.tokens, given.hidden, given.intermediate, given.frozen)
    print(compare(problem, WAYS, given.rounds))


if __name__ == "__main__":
    main()
