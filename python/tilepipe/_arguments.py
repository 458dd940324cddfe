"""Checks of single arguments. The extension words its own refusals alike."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_type(operation: str, argument: str, value: object, expected: str) -> NoReturn:
    raise TypeError(
        f"tilepipe.{operation}: {argument} is of type {type(value).__name__}, but must be "
        f"{expected}"
    )


def is_iterable(value: object) -> bool:
    return value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, Iterable)


def tensor_list(operation: str, argument: str, tensors: Iterable[Any]) -> list[Any]:
    """The call checks the items."""
    if type(tensors) is not list and not is_iterable(tensors):
        refuse_type(operation, argument, tensors, "a sequence of tensors")
    return list(tensors)


def integer(operation: str, argument: str, value: object, bits: int) -> int:
    label = f"tilepipe.{operation}: {argument} is {value!r}, but must"
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{label} be an int")
    if int(value).bit_length() >= bits:
        raise ValueError(f"{label} fit in {bits} bits")
    return int(value)


def _listing(choices: Collection[object]) -> str:
    return ", ".join(map(str, choices))


def require_name(operation: str, argument: str, value: object, names: Collection[str]) -> None:
    if not isinstance(value, str) or value not in names:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(
            f"tilepipe.{operation}: {argument} is {value!r}, but must be one of: {_listing(names)}"
        )


def require_tensor(
    operation: str, argument: str, value: object, dtypes: Collection[torch.dtype]
) -> None:
    label = f"tilepipe.{operation}: {argument}"
    if not isinstance(value, Tensor):
        refuse_type(operation, argument, value, "a torch.Tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{label} is {value.dtype}, but must be one of: {_listing(dtypes)}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{label} is sparse or nested, but must be a dense tensor")
