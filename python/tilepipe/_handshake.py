"""Keeps the ranks of a process group in the same call.

Collectives of unequal sizes hang or end the process. So ahead of a call's collectives, each rank
sends the others a note of a fixed size: the facts that they must share, or why it refuses the call.
Notes travel between the hosts on gloo connections of their own, so they neither wait for a GPU nor
enter a graph.
"""

import collections
import contextlib
import itertools
import json
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilepipe._devices import is_capturing
from tilepipe._torch_private import store_of, timeout_of

# A layer with every part has under 2,000 bytes of facts. A refusal is cut to fit, even if JSON
# needs 12 bytes for each character. A rank may add a number for each other rank.
_NOTE_BYTES, _NOTE_BYTES_PER_RANK, _REFUSAL_CHARACTERS = 4096, 16, 320


class _Disagreement(ValueError):
    """Every rank raises it for the same call, so they stay in step."""


class Sums(NamedTuple):
    """A call's FP32 all-reduces."""

    repeats: int
    values: int
    device: torch.device


class _Note(NamedTuple):
    facts: str = ""  # Lines of name=value.
    refusal: str = ""
    is_ahead: bool = False  # The rank starts its sums without waiting for the others' notes.
    own: Any = None


class _Round(NamedTuple):
    operation: str
    work: Any
    received: bytearray
    timeout: timedelta


class Handshake:
    """One for each process group, from `handshake_of`. Every call starts with a round of notes."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = weakref.ref(group)
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._note_bytes = _NOTE_BYTES + _NOTE_BYTES_PER_RANK * self._size
        first_device = dist.get_backend_config(group).split(":")[0]
        self._timeout = timeout_of(group, torch.device(first_device))
        self._store = dist.PrefixStore("tilepipe", store_of(group))  # type: ignore[attr-defined, unused-ignore]
        self._links: Any = None
        self._unread: collections.deque[_Round] = collections.deque()
        self._agreed_sums: Sums | None = None
        self._loss = ""
        self.blocks = itertools.count()
        self.rounds = 0  # The same on all ranks, so it numbers their calls.

    def meet(self, operation: str, facts: str, timeout_s: float | None, own: Any = None) -> Any:
        """Returns every rank's `own`, or raises on every rank."""
        notes = self._exchange(operation, _Note(facts, own=own), timeout_s)
        self._require_agreement(operation, notes)
        return [note.own for note in notes]

    def announce(
        self, operation: str, facts: str, timeout_s: float | None, sums: Sums, offer: str | None
    ) -> bool:
        """Like `meet`, for a call that goes on to `sums` and then to `confirm`.

        With no `offer` of another way, it does not wait if the sums are those last agreed on. Any
        rank that finds a reason not to go on knows them too, and takes part with NaN.

        Returns:
            Whether all ranks have made the same offer.
        """
        # Only the wait keeps a deadline other than the group's, and a replay sends no notes.
        may_go_ahead = offer is None and timeout_s is None and not is_capturing(sums.device)
        if may_go_ahead and sums == self._agreed_sums:
            self._unread.append(self._send(operation, _Note(facts, is_ahead=True), None))
            return False
        offers = set(self.meet(operation, facts, timeout_s, offer))
        if offer is not None and len(offers) == 1:
            return True
        self._agreed_sums = sums
        return False

    def confirm(self, *, waits: bool) -> None:
        """Reads the notes that `announce` did not wait for, or those of them that have come."""
        while self._unread and (waits or self._unread[0].work.is_completed()):
            oldest = self._unread.popleft()
            self._require_agreement(oldest.operation, self._receive(oldest))

    def refuse(self, operation: str, error: Exception) -> None:
        """Takes the place of `meet` or `announce`. The caller then raises its own error."""
        refusal = f"{type(error).__name__}: {error}"[:_REFUSAL_CHARACTERS]
        with contextlib.suppress(TimeoutError):
            self._exchange(operation, _Note(refusal=refusal), None)

    @contextlib.contextmanager
    def watch(self, operation: str) -> Iterator[None]:
        """A rank that drops out of a call would pair its next one with the others' current one."""
        try:
            yield
        except _Disagreement:
            raise
        except BaseException as error:
            self._loss = self._loss or f"{operation} raised {type(error).__name__}: {error}"
            self._links = None  # Ranks that wait for a note see the connections close.
            self._unread.clear()
            raise

    @contextlib.contextmanager
    def collective(self, operation: str) -> Iterator[None]:
        try:
            with self.watch(operation):
                yield
        except RuntimeError as error:
            raise self._lost(operation) from error

    def _lost(self, operation: str) -> TimeoutError:
        return TimeoutError(
            f"tilepipe.{operation}: rank {self._rank} has lost step with the others, as a rank is "
            f"absent, stopped or has failed, so calls need a new process group ({self._loss})"
        )

    def _exchange(self, operation: str, note: _Note, timeout_s: float | None) -> list[_Note]:
        notes = self._receive(self._send(operation, note, timeout_s))
        is_call_off = any(each.refusal or each.facts != note.facts for each in notes)
        if is_call_off and any(each.is_ahead for each in notes):
            assert self._agreed_sums is not None
            repeats, values, device = self._agreed_sums
            with self.collective(operation):
                for _ in range(repeats):
                    poison = torch.full([values], torch.nan, dtype=torch.float32, device=device)
                    dist.all_reduce(poison, group=self._group())
        return notes

    def _send(self, operation: str, note: _Note, timeout_s: float | None) -> _Round:
        if self._loss:
            raise self._lost(operation)
        self.rounds = (self.rounds + 1) % 2**32
        sent = bytearray(json.dumps(note).encode().ljust(self._note_bytes) * self._size)
        received = bytearray(len(sent))
        timeout = self._timeout if timeout_s is None else timedelta(seconds=max(timeout_s, 1e-3))
        options = dist.AllToAllOptions()
        options.timeout = timeout
        with self.collective(operation):
            if self._links is None:
                self._links = dist.ProcessGroupGloo(
                    self._store, self._rank, self._size, self._timeout
                )
            # One hop, where gloo's all-gather goes round a ring.
            buffers = [torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent)]
            work = self._links.alltoall_base(*buffers, [], [], options)
        return _Round(operation, work, received, timeout)

    def _receive(self, posted: _Round) -> list[_Note]:
        with self.collective(posted.operation):
            posted.work.wait(posted.timeout)
        step, received = self._note_bytes, posted.received
        texts = [bytes(received[start : start + step]) for start in range(0, len(received), step)]
        notes = {text: _Note(*json.loads(text)) for text in set(texts)}
        return [notes[text] for text in texts]

    def _require_agreement(self, operation: str, notes: list[_Note]) -> None:
        label = f"tilepipe.{operation}:"
        for rank, note in enumerate(notes):
            if note.refusal:
                raise _Disagreement(f"{label} rank {rank} refused the call: {note.refusal}")
        for rank, note in enumerate(notes):
            if note.facts != notes[0].facts:
                first, other = (
                    dict(line.rsplit("=", 1) for line in each.facts.splitlines())
                    for each in (notes[0], note)
                )
                name = next(name for name in first | other if first.get(name) != other.get(name))
                raise _Disagreement(
                    f"{label} {name} is {first.get(name)} on rank 0 and {other.get(name)} on rank "
                    f"{rank}, but must be the same on all ranks"
                )


_HANDSHAKES: "weakref.WeakKeyDictionary[dist.ProcessGroup, Handshake]" = weakref.WeakKeyDictionary()


def handshake_of(group: "dist.ProcessGroup") -> Handshake:
    if group not in _HANDSHAKES:
        _HANDSHAKES[group] = Handshake(group)
    return _HANDSHAKES[group]


def confirm_all() -> None:
    for handshake in list(_HANDSHAKES.values()):
        handshake.confirm(waits=True)
