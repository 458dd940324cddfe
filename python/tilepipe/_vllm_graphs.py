"""Puts `layer` and `mlp` into the graphs that vLLM compiles for few tokens and for many.

vLLM traces a model once, cuts the graph at each attention call, and compiles every piece for each
range of token counts. We add ranges, and rewrite only those ones' pieces. So other batches run the
very code that they would run without us.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from torch import nn
from torch.fx import GraphModule, Node
from vllm import envs
from vllm.compilation.backends import VllmBackend
from vllm.config import CompilationMode
from vllm.distributed import get_tp_group

from tilepipe._agreement import Declined, Fates, reason_of
from tilepipe._graph_calls import value_of
from tilepipe._graph_rewrite import Outcome, Rewriter
from tilepipe._graph_sums import SummingRewriter
from tilepipe._vllm_limits import Limits, mark_compile_cache, options_of_calls
from tilepipe._vllm_modules import ModuleReader, is_block, is_wide, most_routed_tokens, most_tokens
from tilepipe._vllm_ranks import Poll
from tilepipe._vllm_routed import expose_weights, is_expert_block, require_routable
from tilepipe._vllm_sums import is_sum, most_summed_tokens

_UNSEEN = "left to vLLM, as only blocks in the compiled graph are taken"


@functools.cache
def _watch_backends() -> WeakSet["CompiledBlocks"]:
    """The models whose graphs are rewritten. It must not keep a stopped engine's weights alive."""
    models, original = WeakSet[CompiledBlocks](), VllmBackend.__call__

    @functools.wraps(original)
    def call(backend: Any, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        # Under any other key, a stock engine could load our graph from the cache.
        key, manager = backend.vllm_config.additional_config, backend.compiler_manager
        ours = next((each for each in models if each.config.additional_config is key), None)
        if ours is None or backend.is_encoder:
            return original(backend, graph, inputs)
        with patch.object(manager, "compile", ours.compiler(manager.compile, graph, inputs)):
            return original(backend, graph, inputs)

    VllmBackend.__call__ = call
    return models


class CompiledBlocks:
    """The blocks of a model that is loaded, but not yet compiled."""

    def __init__(self, config: Any, model: nn.Module, limits: Limits) -> None:
        self.config, self._limits = config, limits
        self._rewriter = Rewriter(model, options_of_calls())
        self._dense: list[Any] = [module for module in model.modules() if is_block(module)]
        experts = [module for module in model.modules() if is_expert_block(module)]
        self._shared = {module for block in experts for module in block.modules()}
        self._experts = [block for block in experts if most_routed_tokens(block, limits)]
        self._outcomes: dict[nn.Module, str] = {}
        self._notes: Path | None = None
        self._was_compiled = False
        self._default = _UNSEEN
        self._routable = list(filter(self._is_routable, self._experts))
        ends = {most_tokens(block.gate_up_proj, limits) for block in self._dense} - {0}
        ends |= {most_routed_tokens(block, limits) for block in self._routable}
        self._most_tokens = max(ends, default=0)
        self._summing: SummingRewriter | None = None
        self._summed_tokens = 0
        self._summed: set[nn.Module] = set()
        self._why_not_summed: dict[nn.Module, str | None] = {}
        self._prefills: set[nn.Module] = set()
        self._prefill_tokens = sys.maxsize
        takes_prefills = limits.dense_max_tokens and limits.dense_prefill_min_tokens
        if takes_prefills and any(is_wide(each.gate_up_proj) for each in self._dense):
            self._prefill_tokens = max(limits.dense_prefill_min_tokens, self._most_tokens + 1)
            ends.add(self._prefill_tokens - 1)
        if config.compilation_config.use_breakable_cudagraph:
            self._default = "left to vLLM, as it compiles only with VLLM_USE_BREAKABLE_CUDAGRAPH=0"
        elif config.compilation_config.mode != CompilationMode.VLLM_COMPILE:
            self._default = "left to vLLM, as it does not compile this model piecewise"
        elif not ends:
            self._default = "left to vLLM, as the limit is 0 tokens"
        else:
            if config.parallel_config.tensor_parallel_size > 1 and limits.summed_max_tokens:
                self._take_sums(model)
            self._attach({*ends, self._summed_tokens} - {0})

    def _take_sums(self, model: nn.Module) -> None:
        limits = self._limits
        blocks = [each for each in self._dense if each not in self._shared]
        dense_tokens = min((most_tokens(each.gate_up_proj, limits) for each in blocks), default=0)
        if not (limit := min(limits.summed_max_tokens, dense_tokens)):
            return
        try:
            most = most_summed_tokens(self.config, next(model.parameters()).device, limit)
        except Declined as error:
            self._why_not_summed = dict.fromkeys(blocks, str(error))
            return
        self._summing = SummingRewriter(model, get_tp_group().cpu_group, is_sum, most)
        self._summed_tokens, self._poll = most, Poll(get_tp_group().cpu_group)

    def _is_routable(self, block: nn.Module) -> bool:
        try:
            require_routable(self.config, block)
        except Declined as error:
            self._outcomes[block] = f"left to vLLM, as {error}"
        return block not in self._outcomes

    def _attach(self, ends: set[int]) -> None:
        config, compilation = self.config, self.config.compilation_config
        known = compilation.compile_ranges_endpoints
        endpoints = sorted({*known, *(end for end in ends if end < max(known))})
        # A graph finds its process group by name.
        sums = self._summing and (self._summed_tokens, get_tp_group().cpu_group.group_name)
        mark_compile_cache(config, "tilepipe_graphs", (self._limits, sums))
        compilation.compile_ranges_endpoints = endpoints
        key = json.dumps([config.compile_factors(), config.parallel_config.rank], default=str)
        name = hashlib.sha256(key.encode()).hexdigest()
        self._notes = Path(envs.VLLM_CACHE_ROOT, "tilepipe", f"{name}.json")
        for block in self._routable:
            expose_weights(block)
        _watch_backends().add(self)

    def compiler(
        self, compile_piece: Callable[..., Any], whole: GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        """A `compile_piece` that first rewrites those pieces of `whole` that serve our ranges."""
        # A piece's placeholders share their fake tensors with those of the whole graph.
        placeholders = (node for node in whole.graph.nodes if node.op == "placeholder")
        given = {id(value_of(node)): each for node, each in zip(placeholders, inputs, strict=False)}
        # vLLM passes fake inputs when it only puts cached pieces together again.
        self._was_compiled |= any(map(self._rewriter.owners.of, inputs))

        def input_of(node: Node) -> Any:
            return given.get(id(value_of(node)))

        def compile_rewritten(piece: GraphModule, *arguments: Any, **keywords: Any) -> Any:
            try:
                tokens = keywords["compile_range"]
                reader = ModuleReader(self.config, self._limits, tokens, self._routable)
                if tokens.end <= self._summed_tokens and self._was_compiled:
                    piece = self._with_sums(piece, reader, input_of)
                if tokens.end <= self._most_tokens or tokens.start >= self._prefill_tokens:
                    piece = self._rewritten(piece, reader, input_of)
            except Exception as error:  # The piece is still whole, so vLLM can go on.
                self._default = f"left to vLLM, as {reason_of(error)}"
            return compile_piece(piece, *arguments, **keywords)

        return compile_rewritten

    def _with_sums(
        self, piece: GraphModule, reader: ModuleReader, input_of: Callable[[Node], object]
    ) -> GraphModule:
        """Only if all ranks would take the same ones, or their collectives would not pair up."""
        assert self._summing is not None
        reader = replace(reader, takes_sums=True, expert_blocks=[])
        try:
            summed, outcomes = self._summing.rewrite(piece, reader, input_of)
        except Exception as error:  # The other ranks must hear of it.
            summed, outcomes = piece, [Outcome(b, None, reason_of(error)) for b in self._dense]
        # A rank that loads its graphs from the cache is absent. It has made this choice before.
        if len(set(self._poll.gather(str([each.operation for each in outcomes])) or ())) > 1:
            reason = "another rank objected"
            summed, outcomes = piece, [Outcome(o.block, None, o.reason or reason) for o in outcomes]
        self._summed |= {each.block for each in outcomes if each.operation}
        self._why_not_summed |= {each.block: each.reason for each in outcomes}
        return summed

    def _rewritten(
        self, piece: GraphModule, reader: ModuleReader, input_of: Callable[[Node], object]
    ) -> GraphModule:
        tokens = reader.tokens
        piece, outcomes = self._rewriter.rewrite(piece, reader, input_of)
        # Ranges come in rising order, so a block's last success has its highest token count.
        for each in outcomes:
            if each.operation is None:
                self._outcomes.setdefault(each.block, f"left to vLLM, as {each.reason}")
            elif tokens.end > self._most_tokens:
                self._prefills.add(each.block)
            else:
                note = f" (a longer span was left, as {each.reason})" if each.reason else ""
                most = f"{tokens.end} token{'s' * (tokens.end > 1)}"
                self._outcomes[each.block] = f"`{each.operation}` up to {most}{note}"
        return piece

    def _fate_of(self, block: nn.Module) -> str:
        fate = self._outcomes.get(block, self._default)
        if block in self._summed:
            summed = f"`layer` with the all-reduces up to {self._summed_tokens} tokens"
            fate = f"{summed}, {fate}" if block in self._outcomes else summed
        if block in self._prefills:
            fate += f", and from {self._prefill_tokens} on"
        if block not in self._summed and (reason := self._why_not_summed.get(block)):
            fate += f" (the all-reduces stay vLLM's, as {reason})"
        return fate

    def fates(self) -> Fates:
        """Ask once vLLM has compiled, or loaded from its cache."""
        dense = [each for each in self._dense if each in self._outcomes or each not in self._shared]
        nouns = dict.fromkeys(dense, "dense block") | dict.fromkeys(self._experts, "expert layer")
        counts = Fates((noun, self._fate_of(block)) for block, noun in nouns.items())
        if self._notes is None:
            return counts
        # A cached graph is not rewritten again, so the run that compiled it leaves a note.
        if not self._was_compiled:
            with suppress(OSError, ValueError):
                return Fates(map(tuple, json.loads(self._notes.read_text())))
            return Fates((noun, "as in vLLM's cached graph, if any") for noun in nouns.values())
        with suppress(OSError):
            self._notes.parent.mkdir(parents=True, exist_ok=True)
            self._notes.write_text(json.dumps(list(counts.elements())))
        return counts
