"""Patches a block outside transformers' registry, by giving it a subclass with another method.

A class, unlike a bound forward, holds no reference to the module. So copies and replicas use their
own weights, the model is freed without the garbage collector, and layers share compiled code.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilepipe._patch_gain import TOO_SMALL, is_too_small
from tilepipe._patch_mlp import MlpForm, prove_mlp
from tilepipe._patch_report import Site
from tilepipe._patch_routed import Llama4Form, LongcatForm, is_routed, prove_routed
from tilepipe._patch_source import RUN, Excerpt, decorated_like, excerpts_of, rewrite, undecorated
from tilepipe._patch_wrappers import change_class, has_own

# The names of the two projections, in the layers that are known to hold them beside attention.
INLINE_PAIRS = ({"fc1", "fc2"}, {"intermediate", "output"})

Form = MlpForm | Llama4Form | LongcatForm
# A block holds only its form's number. Compiled code checks every field that it has read, before
# each run, and so does that once for all equal blocks.
_FORMS: dict[int, Form] = {}


class Proof(NamedTuple):
    """`form` stands for the whole forward, or else for an excerpt of the method `name`."""

    form: Form
    name: str = "forward"
    excerpt: Excerpt | None = None


def _excerpts_in(module: nn.Module) -> list[tuple[str, Excerpt]]:
    """Those of its forward, and of the methods that this names, that use two of its layers."""
    kind = type(module)
    named = getattr(getattr(undecorated(kind.forward), "__code__", None), "co_names", ())
    methods = {name: getattr(kind, name, None) for name in ("forward", *named)}
    return [
        (name, excerpt)
        for name, method in methods.items()
        if callable(method) and (name == "forward" or not has_own(module, name))
        for excerpt in excerpts_of(undecorated(method))
        if len(excerpt.attributes & module._modules.keys()) > 1
    ]


def prove_dense(module: nn.Module) -> Proof:
    if is_routed(module):
        return Proof(prove_routed(module))
    try:
        return Proof(prove_mlp(module, type(module).forward))
    except ValueError as error:
        whole, inline = str(error), None
    for name, excerpt in _excerpts_in(module):
        try:
            form = prove_mlp(module, excerpt.function)
        except ValueError as error:
            if any(pair <= excerpt.attributes for pair in INLINE_PAIRS):
                inline = inline or str(error)
            continue
        rewrite(excerpt)
        return Proof(form, name, excerpt)
    raise ValueError(inline or whole)


def _run(module: Any, inputs: tuple[Any, ...]) -> Any:
    """Returns None if the block's own code has to run."""
    if (number := getattr(module, "_tilepipe_form", None)) is None:
        return None  # A wrapper or a subclass that came later may outlive the patch.
    form = _FORMS[number]
    if type(form) is MlpForm and is_too_small(inputs[0], form.flops):
        if not is_dynamo_compiling():  # Compiled code would check the site before each run.
            module._tilepipe_site.count_fallback(TOO_SMALL)
        return None
    site = module._tilepipe_site
    try:
        if not site.recomputes and type(form) is MlpForm and form.is_trained(module, inputs):
            site.count_fallback("it needs a gradient, and recompute is False")
            return None
        result = form.run(module, inputs, site.options)
    except (KeyError, TypeError, ValueError) as error:
        site.fall_back(error)  # The original computes it, or names the fault.
        return None
    site.count_call()
    return result


def _note_fallback(module: Any, reason: str) -> None:
    if (site := getattr(module, "_tilepipe_site", None)) is not None:
        site.fall_back(reason)


_REPLACED = "its class has had that method replaced; call tilepipe.patch again"


def _whole_forward(original: Any, proven: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    count = len(names)

    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        given = inputs
        if named:
            given += tuple([named[name] for name in names[len(inputs) :] if name in named])
        if original.forward is not proven:
            _note_fallback(self, _REPLACED)
        elif len(given) != count or len(inputs) + len(named) != count:
            _note_fallback(self, "it got an optional argument; leave that out")
        elif (result := _run(self, given)) is not None:
            return result
        return original.forward(self, *inputs, **named)

    return forward


def _with_excerpt(original: Any, proven: Any, name: str, excerpt: Excerpt) -> Callable[..., Any]:
    twin = decorated_like(proven, rewrite(excerpt))

    @functools.wraps(proven)  # transformers reads its signature.
    def method(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        if getattr(original, name) is proven and hasattr(type(self), RUN):
            return twin(self, *inputs, **named)
        _note_fallback(self, _REPLACED)
        return getattr(original, name)(self, *inputs, **named)

    return method


@functools.cache
def _patched_class(
    original: Any, proven: object, names: tuple[str, ...], name: str, excerpt: Excerpt | None
) -> type[nn.Module]:
    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        state = dict(self.__getstate__())  # type: ignore[no-untyped-call, unused-ignore]
        state.pop("_tilepipe_form", None)
        return _new_block, (original,), state

    members = {"__reduce_ex__": reduce, "_tilepipe_original": original}
    if excerpt is None:
        members[name] = _whole_forward(original, proven, names)
    else:
        members[name] = _with_excerpt(original, proven, name, excerpt)
        members[RUN] = lambda self, *inputs: _run(self, inputs)
    # transformers and accelerate pick modules by the names of their classes.
    return type(original.__name__, (original,), members)


def _number_of(form: Form) -> int:
    for number, known in list(_FORMS.items()):
        if type(known) is type(form) and known == form:
            return number
    _FORMS[id(form)] = form
    return id(form)


def patch_dense(module: nn.Module, proof: Proof, site: Site) -> None:
    form, name, excerpt = proof
    if type(form) is MlpForm and (site.options or site.is_strict or site.is_quantized):
        form = form._replace(flops=0)
    kind: Any = type(module)
    change_class(module, _patched_class(kind, getattr(kind, name), form.input_names, name, excerpt))
    vars(module).update(_tilepipe_form=_number_of(form), _tilepipe_site=site)


@functools.cache
def _unpatched_class(kind: type) -> type:
    """FSDP and parametrisations may have derived a class from the patched one."""
    if not hasattr(kind, "_tilepipe_original"):
        return kind
    if (original := vars(kind).get("_tilepipe_original")) is not None:
        return original  # type: ignore[no-any-return]
    members = dict(vars(kind))
    # transformers wraps the inherited forward for each subclass of its layers.
    wrapped = getattr(members.get("forward"), "__wrapped__", None)
    if wrapped is not None and any(wrapped is getattr(b, "forward", None) for b in kind.__bases__):
        del members["forward"]
    return type(kind.__name__, tuple(map(_unpatched_class, kind.__bases__)), members)


def unpatch_dense(module: nn.Module) -> None:
    kind: Any = type(module)
    if hasattr(kind, "_tilepipe_original"):
        change_class(module, _unpatched_class(kind))
        vars(module).pop("_tilepipe_form", None)
        vars(module).pop("_tilepipe_site", None)


@functools.cache
def _loading_class(original: type[nn.Module]) -> type[nn.Module]:
    def load_state(module: nn.Module, state: dict[str, Any]) -> None:
        state = dict(state)
        site = copy.copy(state.pop("_tilepipe_site", None)) or Site()
        module.__class__ = original
        module.__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        with contextlib.suppress(ValueError):
            patch_dense(module, prove_dense(module), site)

    return type(original.__name__, (original,), {"__setstate__": load_state})


def _new_block(original: Any) -> nn.Module:
    """Pickles hold this name and the original class, but no proof. Loading proves it again."""
    return object.__new__(_loading_class(original))
