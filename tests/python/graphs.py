"""Captures calls in a CUDA graph."""

import torch


def capture(function, stream=None):
    """Returns the graph and what the function returned. Nothing runs beforehand."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result
