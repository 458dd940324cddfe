"""Rewrites a tensor-parallel graph, so that `layer` also does the all-reduces in its span."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.fx import GraphModule, Interpreter, Node

from tilepipe._agreement import reason_of
from tilepipe._graph_calls import Call, value_of
from tilepipe._graph_rewrite import Reader, Rewriter
from tilepipe._graph_spans import Part, Span
from tilepipe._options import Options
from tilepipe._parallel_layer import is_summed_in_launch
from tilepipe._parts import Mlp

# Only this kernel has the sums.
OPTIONS = Options(kernel="decode")


class SummingRewriter(Rewriter):
    """For graphs of up to `most_tokens`. `is_sum` knows the engine's all-reduce over `group`."""

    def __init__(
        self,
        model: nn.Module,
        group: dist.ProcessGroup,
        is_sum: Callable[[Node], bool],
        most_tokens: int,
    ) -> None:
        super().__init__(model, OPTIONS, group)
        self._is_sum, self._most_tokens = is_sum, most_tokens
        self._ranks = dist.get_world_size(group)

    def _ends_call(self, reader: Reader, node: Node) -> bool:
        return reader.is_collective(node) and not self._is_sum(node)

    def _run_node(self, engine: Interpreter, node: Node) -> Any:
        """A rank's shards make a layer of their own, so a comparison waits for no other rank."""
        is_sum = self._is_sum(node)
        return engine.env[node.all_input_nodes[0]] if is_sum else engine.run_node(node)

    def _has_operation(self, span: Span[Call], block: Part) -> bool:
        """`layer` adds up the results of out_proj and of the block, and nothing else."""
        sums = [node for node in span.nodes if self._is_sum(node)]
        results = [node for call in (span.out_proj, span.block) if call for node in call.outputs]
        return span.residual is not None and isinstance(block, Mlp) and sums == results

    def _compare(
        self,
        module: GraphModule,
        span: Span[Call],
        reader: Reader,
        parts: dict[Call, Part],
        given: dict[Node, object],
    ) -> str | None:
        return self._misfit(span, parts) or super()._compare(module, span, reader, parts, given)

    def _misfit(self, span: Span[Call], parts: dict[Call, Part]) -> str | None:
        def rows_like(node: Any) -> Any:
            fake = value_of(node)
            return torch.zeros(
                self._most_tokens, fake.size(-1), dtype=fake.dtype, device=fake.device
            )

        names = ("out_proj", "norm", "block", "next_norm")
        keywords: dict[str, Any] = {name: parts.get(getattr(span, name)) for name in names}
        keywords["next_proj"] = tuple(parts[each] for each in span.next_proj) or None
        try:
            x, residual = map(rows_like, span.activations)
            fits = is_summed_in_launch(self._ranks, x, residual, keywords, OPTIONS)
        except Exception as error:
            return reason_of(error)
        return None if fits else "its sums do not fit one launch"
