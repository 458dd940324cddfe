"""Runs one decoder layer's span through `layer`, and a patched block, and checks both in FP32."""

import copy
import sys

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

import tilepipe
from tilepipe import Linear, Mlp, Norm

TOKENS, HIDDEN, INTERMEDIATE = 8, 512, 1408
ERROR_LIMIT = 8e-3

torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
up, down = nn.Linear(HIDDEN, INTERMEDIATE, bias=False), nn.Linear(INTERMEDIATE, HIDDEN, bias=False)
out_proj, qkv = nn.Linear(HIDDEN, HIDDEN, bias=False), nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
model = nn.ModuleDict({"out_proj": out_proj, "mlp": nn.Sequential(up, nn.GELU(), down), "qkv": qkv})
exact = copy.deepcopy(model.to(device, torch.bfloat16)).float()
attended, residual = torch.randn(2, TOKENS, HIDDEN, device=device).bfloat16()
norm = Norm(attended.new_ones(HIDDEN))


def error_of(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).norm() / expected.norm())


_, projected = tilepipe.layer(
    attended,
    residual,
    out_proj=Linear(out_proj.weight),
    norm=norm,
    block=Mlp(up.weight, down.weight, activation="gelu"),
    next_norm=norm,
    next_proj=Linear(qkv.weight),
)
stream = residual + exact["out_proj"](attended.float())
stream = stream + exact["mlp"](rms_norm(stream, [HIDDEN], eps=norm.eps))
errors = {"layer": error_of(projected, exact["qkv"](rms_norm(stream, [HIDDEN], eps=norm.eps)))}

tilepipe.patch(model, strict=True)
errors["patch"] = error_of(model["mlp"](attended), exact["mlp"](attended.float()))

for name, error in errors.items():
    print(f"{name} on {device}: the relative error is {error:.1e}")
sys.exit(0 if all(error < ERROR_LIMIT for error in errors.values()) else 1)
