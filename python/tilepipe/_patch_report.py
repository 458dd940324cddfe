"""What `patch` did, and what the patched blocks' calls have done since."""

from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_dynamo_compiling

from tilepipe._options import Options


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names of `model.named_modules()`.

    The counts grow as the model runs. Compiled code and replays of graphs add nothing to them.

    Attributes:
        patched: One name for each dense block, and one for each layer's experts.
        skipped: Why each other block was left alone.
        calls: How often each patched block ran through tilepipe.
        fallbacks: For each block that ran its own code instead, how often for each reason.
    """

    __module__ = "tilepipe"  # Pickles hold this name.

    patched: list[str]
    skipped: dict[str, str]
    calls: dict[str, int] = field(default_factory=dict, compare=False)
    fallbacks: dict[str, dict[str, int]] = field(default_factory=dict, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"calls": {}, "fallbacks": {}} | state)  # Version 0.1 had no counts.

    def __str__(self) -> str:
        lines = [f"blocks patched: {len(self.patched)}, skipped: {len(self.skipped)}"]
        lines += lines_by_reason(list(self.skipped.items()))
        if not self.patched and not self.skipped:
            lines.append("  found no MLP block or experts")
        calls = sum(self.calls.values())
        fallbacks = sum(sum(each.values()) for each in self.fallbacks.values())
        if calls or fallbacks:
            lines.append(f"calls through tilepipe: {calls}, fallbacks: {fallbacks}")
            reasons = [(name, each) for name, counts in self.fallbacks.items() for each in counts]
            idle = [name for name, n in self.calls.items() if not n and name not in self.fallbacks]
            lines += lines_by_reason(reasons + [(name, "not called so far") for name in idle])
        return "\n".join(lines)


def lines_by_reason(reasons: list[tuple[str, str]]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons:
        names_by_reason.setdefault(reason, []).append(name)
    lines = []
    for reason, (first, *others) in names_by_reason.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"  {first or 'the model itself'}{more}: {reason}")
    return lines


class Site:
    """One patched block's settings, and its entry in the report. A copy counts for no report."""

    def __init__(
        self,
        name: str = "",
        options: Options | None = None,
        is_strict: bool = False,
        is_quantized: bool = False,
        recomputes: bool = True,
        report: PatchReport | None = None,
    ) -> None:
        self.name, self.options = name, options
        self.is_strict, self.is_quantized, self.recomputes = is_strict, is_quantized, recomputes
        self.report = report or PatchReport([], {}, {name: 0})

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.name, self.options, self.is_strict, self.is_quantized, self.recomputes)

    def count_call(self) -> None:
        # Compiled code would be specialised on the count.
        if not is_dynamo_compiling():
            self.report.calls[self.name] += 1

    def fall_back(self, reason: object) -> None:
        """Comes before the block's own code, and raises if that must not run."""
        if self.is_strict or self.is_quantized:
            rule = "strict=True forbids its own code"
            if self.is_quantized:
                rule = "its own code needs the 16-bit weights that tilepipe.unpatch restores"
            raise RuntimeError(
                f"tilepipe.patch: {self.name or 'the model'} cannot run through tilepipe, and "
                f"{rule}: {reason}"
            )
        self.count_fallback(reason)

    def count_fallback(self, reason: object) -> None:
        if not is_dynamo_compiling():
            counts = self.report.fallbacks.setdefault(self.name, {})
            counts[str(reason)] = counts.get(str(reason), 0) + 1
