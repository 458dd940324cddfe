"""Runs one gated MLP block, on the GPU if there is one, and compares it with PyTorch in FP32."""

import sys

import torch
from torch.nn.functional import silu

import tilepipe

TOKENS, HIDDEN, INTERMEDIATE = 100, 512, 1408
ERROR_LIMIT = 8e-3

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
gate, up, down = (
    (torch.randn(outputs, inputs, device=device) / inputs**0.5).bfloat16()
    for outputs, inputs in [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
)

y = tilepipe.mlp(x, up, down, gate=gate, activation="silu")
tilepipe.check()

x, gate, up, down = (tensor.float() for tensor in (x, gate, up, down))
expected = (silu(x @ gate.T) * (x @ up.T)) @ down.T
error = ((y - expected).norm() / expected.norm()).item()
print(f"tilepipe {tilepipe.__version__} on {device}: the relative error is {error:.1e}")
sys.exit(0 if error < ERROR_LIMIT else 1)
