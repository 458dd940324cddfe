"""What a release must keep: names, signatures, operators' schemas, and what stored files hold.

A line of stored/surface.txt may gain a last argument with a default, and new lines may come. Any
other change to it, or to another file in stored/, breaks users' programs or files.
"""

import dataclasses
import inspect
import math
import pickle
import re
import typing
from pathlib import Path

import pytest
import torch

import tilepipe
from tilepipe import _core, _operations, _parallel, _recipes

STORED = Path(__file__).with_name("stored")
PROTOCOLS = ("__call__", "__getitem__", "__len__")


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def lines_of_class(name, kind):
    yield name + (signature_of(kind) if inspect.isfunction(kind.__init__) else "")
    members = {field.name for field in getattr(kind, "__dataclass_fields__", {}).values()}
    members |= {each for each in dir(kind) if not each.startswith("_") or each in PROTOCOLS}
    for member in sorted(members):
        value = inspect.getattr_static(kind, member, None)
        yield f"{name}.{member}{signature_of(value) if inspect.isfunction(value) else ''}"


def lines_of_operators():
    names = "\n".join(torch._C._dispatch_get_all_op_names())
    for name in sorted(re.findall(r"^tilepipe::([^_].*)", names, re.MULTILINE)):
        schema = getattr(torch.ops.tilepipe, name).default._schema
        arguments = [
            f"{each.type} {each.name}"
            + (f"={each.default_value!r}" if each.has_default_value() else "")
            for each in schema.arguments
        ]
        results = ", ".join(str(each.type) for each in schema.returns)
        yield f"torch.ops.tilepipe.{name}({', '.join(arguments)}) -> ({results})"


def surface():
    for name in tilepipe.__all__:
        value = getattr(tilepipe, name)
        if inspect.isclass(value):
            yield from lines_of_class(name, value)
        else:
            yield name + (signature_of(value) if callable(value) else "")
    fields = typing.get_type_hints(tilepipe.Options)
    for name, kind in [
        ("activation", _operations.Activation),
        ("format", _recipes.Format),
        ("kernel", fields["kernel"]),
        ("recipe", _recipes.Recipe),
        ("scheduler", fields["scheduler"]),
        ("strategy", _parallel.Strategy),
    ]:
        yield f"{name}: {', '.join(typing.get_args(kind))}"
    yield from lines_of_operators()


def test_the_surface_is_the_released_one():
    assert list(surface()) == (STORED / "surface.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    assert {name for name in vars(tilepipe) if not name.startswith("_")} <= set(tilepipe.__all__)
    modules = Path(tilepipe.__file__).parent.glob("*.py")
    assert [each.name for each in modules if not each.name.startswith("_")] == []


def test_the_literal_types_name_what_the_library_has():
    assert typing.get_args(_operations.Activation) == _core.activations
    assert typing.get_args(_recipes.Recipe) == tuple(_core.recipes)


def test_values_are_pickled_under_their_public_names():
    kinds = [getattr(tilepipe, name) for name in tilepipe.__all__]
    kinds = [*filter(dataclasses.is_dataclass, kinds), tilepipe.QuantizedTensor]
    assert {kind.__module__ for kind in kinds} == {"tilepipe"}


def test_stored_options_load():
    stored = b"ctilepipe\nOptions\n(Vstatic\nVportable\nI00\nI7\nF2.5\ntR."
    fields = {"scheduler": "static", "kernel": "portable", "pipelined": False}
    assert pickle.loads(stored) == tilepipe.Options(**fields, max_sms=7, timeout_s=2.5)


# The stored weights: their shapes, formats, and the rows and columns of a block.
WEIGHTS = {
    "fp8_tensor": ((3, 5), "e5m2", (3, 5)),
    "fp8_row": ((2, 3, 5), "e4m3", (1, 5)),
    "fp8_block": ((129, 130), "e4m3", (128, 128)),
    "mxfp8": ((3, 40), "e4m3", (1, 32)),
}


def stored_values(recipe):
    """The data count from -6 to 6 over and over, and block n has the scale 2^(n - 2)."""
    shape, _, (rows, columns) = WEIGHTS[recipe]
    data = (torch.arange(math.prod(shape)) % 13 - 6).view(shape)
    grid = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    scales = 2.0 ** (torch.arange(math.prod(grid)) - 2).view(grid)
    scales = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return data * scales[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("file", ["quantized_v1.pt", "quantized_v1.pickle"])
def test_stored_quantized_tensors_keep_their_values(device, file):
    if file.endswith(".pt"):
        weights = torch.load(STORED / file, map_location=device, weights_only=True)
    else:
        weights = pickle.loads((STORED / file).read_bytes())
    assert list(weights) == list(WEIGHTS)
    for recipe, weight in weights.items():
        assert (weight.recipe, weight.format) == (recipe, WEIGHTS[recipe][1])
        assert torch.equal(weight.to(device).dequantize().cpu(), stored_values(recipe))
