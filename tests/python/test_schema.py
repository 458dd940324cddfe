"""An operation follows from its function's signature, and can grow without changing old calls."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import Tensor

import tilepipe
from blocks import assert_same_bits, random_values, random_weight
from operators import compiled
from tilepipe import _core, _experts, _operations
from tilepipe._autograd import Backward
from tilepipe._library import Operation
from tilepipe._quantized_tensor import Weight


@pytest.mark.parametrize(
    "operation",
    [_operations.MLP, _operations.CHAIN, _experts.MOE, _experts.GROUPED_GEMM],
    ids=lambda operation: operation.schema.name,
)
def test_a_function_passes_on_its_arguments_in_order(monkeypatch, operation):
    function = getattr(tilepipe, operation.schema.name)
    given = {name: [name] for name in inspect.signature(function).parameters}
    monkeypatch.setattr(operation, "call", lambda *arguments: arguments)
    assert function(**given) == tuple(given.values())


def _grown(
    x: Tensor,
    up: Weight,
    *,
    out: Tensor | None = None,
    options: tilepipe.Options | None = None,
    skip: Weight | None = None,
    scale: float = 1.0,
) -> Tensor:
    """x @ (up + skip).T * scale, whose last two arguments came after a release."""
    return GROWN.call(x, up, out, options, skip, scale)


def matrix_of(values):
    weights = [each for each in (values["up"], values["skip"]) if each is not None]
    wide = [each if torch.is_tensor(each) else each.dequantize(torch.bfloat16) for each in weights]
    return sum(wide) * values["scale"]


class GrownCall:
    """What the extension would do for `_grown`."""

    def __init__(self, names, values, _options):
        self.values = dict(zip(names, values, strict=True))

    @classmethod
    def run_or_lower(cls, *arguments):
        call = cls(*arguments)
        return call if torch.is_grad_enabled() and call.values["x"].requires_grad else call.run()

    def run(self):
        return torch.mm(self.values["x"], matrix_of(self.values).T, out=self.values["out"])


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(_core, "Signature", lambda _operation, names: names)
    GROWN = Operation(
        _grown,
        lambda call: call.result(call.require("up", None, call.x.size(-1))[0], "out"),
        backward=Backward(lambda gradient, values, _wanted: {"x": gradient @ matrix_of(values)}),
    )


def test_new_arguments_come_last_in_the_operators():
    old = "Tensor x, Tensor up, Tensor? up_scales, str[] recipes"
    skip = "Tensor? skip=None, Tensor? skip_scales=None, Tensor? skip_secondary=None"
    new = f"Tensor? up_secondary=None, {skip}, float scale=1., *"
    assert f"({old}, {new}" in str(torch.ops.tilepipe._grown.default._schema)
    assert f"({old}, Tensor(a!) out, {new}" in str(torch.ops.tilepipe._grown_out.default._schema)


@pytest.mark.parametrize("way", ["eager", "compiled", "compiled_out", "old_program"])
def test_new_arguments_reach_the_call_and_its_gradient(monkeypatch, way):
    monkeypatch.setattr(_core, "Call", GrownCall)
    monkeypatch.setattr(_core, "run_or_lower", GrownCall.run_or_lower)
    x, up = random_values(5, 32, device="cpu").clone(), random_weight(8, 32, device="cpu").clone()
    new = {"skip": tilepipe.quantize(up.flip(0), "fp8_row"), "scale": 0.5}
    function = _grown if way == "eager" else compiled(_grown, "cpu")
    if way == "old_program":
        new = {"skip": None, "scale": 1.0}
        result = torch.ops.tilepipe._grown(x.requires_grad_(), up, None, [""])
    elif way == "compiled_out":
        function(x, up, out=(result := x.new_full((5, 8), torch.nan)), **new)
    else:
        result = function(x.requires_grad_(), up, **new)
    matrix = matrix_of({"up": up} | new)
    assert_same_bits(result.detach(), x.detach() @ matrix.T)
    if x.requires_grad:
        result.backward(gradient := torch.randn_like(result))
        assert_same_bits(x.grad, gradient @ matrix)


def test_one_module_holds_the_private_entry_points_of_pytorch():
    private = re.compile(r"\btorch\._[a-zA-Z]|\b(aten|forward_ad)\._|\._get_backend")
    modules = Path(tilepipe.__file__).parent.glob("*.py")
    users = [each.name for each in modules if private.search(each.read_text())]
    assert users == ["_torch_private.py"]
