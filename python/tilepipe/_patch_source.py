"""Finds a block that is only a few statements of a longer method, and cuts it out.

BERT's, BART's and OPT's layers have such blocks. The statements become a function, which is proved
as any other. A twin of the method then tries `self._tilepipe_run` first, and runs the statements
if that returns None.
"""

import ast
import copy
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

RUN = "_tilepipe_run"
_RESULT = "_tilepipe_result"
_MOST_STATEMENTS = 6


class Excerpt(NamedTuple):
    """Statements in a row, of which the rest of the method reads only the last one's target.

    Attributes:
        function: Takes the module and the variables that they read, and returns that target.
        attributes: What they read of the module.
    """

    method: Any
    start: int
    stop: int
    function: FunctionType
    attributes: frozenset[str]


def digest_of(function: Any) -> str:
    """Of its source, for code that is known rather than proved."""
    try:
        source = inspect.getsource(function.__code__)
    except (AttributeError, OSError):
        return ""
    return hashlib.sha256(" ".join(source.split()).encode()).hexdigest()[:16]


def _cells_of_wrapped(function: Any) -> list[CellType]:
    """Where a decorator's function holds the one that it wraps."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not isinstance(function, FunctionType):
        return []
    return [cell for cell in function.__closure__ or () if _holds(cell, inner)]


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def undecorated(method: Any) -> Any:
    return undecorated(method.__wrapped__) if _cells_of_wrapped(method) else method


def decorated_like(method: Any, twin: FunctionType) -> FunctionType:
    """Copies of the method's decorators, around `twin`."""
    if not _cells_of_wrapped(method):
        return twin
    inner = CellType(decorated_like(method.__wrapped__, twin))
    cells = tuple(
        inner if _holds(each, method.__wrapped__) else each for each in method.__closure__
    )
    wrapper = FunctionType(method.__code__, method.__globals__, None, method.__defaults__, cells)
    wrapper.__kwdefaults__ = method.__kwdefaults__
    return wrapper


def _find_code(code: CodeType, like: CodeType) -> CodeType | None:
    if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
        return code
    inner = (_find_code(each, like) for each in code.co_consts if isinstance(each, CodeType))
    return next((each for each in inner if each is not None), None)


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    return _find_code(compile(tree, like.co_filename, "exec", dont_inherit=True), like)


@functools.lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module:
    return ast.parse(source)


def _locate(method: FunctionType) -> tuple[ast.Module, ast.FunctionDef] | None:
    code = method.__code__
    try:
        tree = _parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
    except SyntaxError:
        return None
    for kind in (each for each in tree.body if isinstance(each, ast.ClassDef)):
        for node in kind.body:
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first == code.co_firstlineno:
                    return tree, node
    return None


def _names(nodes: list[Any], context: type = ast.expr_context) -> list[str]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in found if isinstance(each.ctx, context)]


def _is_simple(statement: ast.stmt) -> bool:
    """An assignment to one variable, or a return."""
    if any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement)):
        return False
    if isinstance(statement, ast.Assign):
        return [type(each) for each in statement.targets] == [ast.Name]
    return isinstance(statement, ast.Return) and statement.value is not None


def _cut(method: FunctionType, body: list[Any], start: int, stop: int) -> Excerpt | None:
    code, statements = method.__code__, body[start:stop]
    own = code.co_varnames[0]
    inputs: dict[str, None] = {}
    assigned: set[str] = set()
    for statement in statements:
        for name in _names([statement], ast.Load):
            if name in (*code.co_varnames[1:], *code.co_cellvars) and name not in assigned:
                inputs[name] = None
        assigned.update(_names([statement], ast.Store))
    last = statements[-1]
    target = _names(last.targets)[0] if isinstance(last, ast.Assign) else None
    attributes = frozenset(
        each.attr
        for statement in statements
        for each in ast.walk(statement)
        if isinstance(each, ast.Attribute) and getattr(each.value, "id", None) == own
    )
    is_needed_later = (assigned - {target}) & {*_names(body[stop:]), *code.co_cellvars}
    if not inputs or own in inputs or len(attributes) < 2 or is_needed_later:
        return None
    tree: Any = ast.parse(f"def excerpt({own}, {', '.join(inputs)}): return {target}")
    tree.body[0].body[:0] = statements
    module = compile(tree, code.co_filename, "exec", dont_inherit=True)
    inner = next(each for each in module.co_consts if isinstance(each, CodeType))
    return Excerpt(method, start, stop, FunctionType(inner, method.__globals__), attributes)


def _excerpts(method: FunctionType, body: list[ast.stmt]) -> Iterator[Excerpt]:
    is_simple = [_is_simple(each) for each in body]
    for length in range(1, _MOST_STATEMENTS + 1):
        for start in range(len(body) - length + 1):
            stop = start + length
            if all(is_simple[start:stop]) and (found := _cut(method, body, start, stop)):
                yield found


@functools.cache
def excerpts_of(method: Any) -> list[Excerpt]:
    """The shortest first. A method has none if it calls super() or its source is not at hand."""
    is_plain = isinstance(method, FunctionType) and not method.__closure__
    if not is_plain or not method.__code__.co_argcount or (found := _locate(method)) is None:
        return []
    is_rebound = method.__code__.co_varnames[0] in _names(found[1].body, ast.Store)
    return [] if is_rebound else list(_excerpts(method, found[1].body))


@functools.cache
def rewrite(excerpt: Excerpt) -> FunctionType:
    method, code = excerpt.method, excerpt.method.__code__
    located = _locate(method)
    if located is None or _compile(located[0], code) != code:
        raise ValueError("its source file differs from the code that runs; restart Python")
    tree, node = located
    statements: list[Any] = copy.deepcopy(node.body[excerpt.start : excerpt.stop])
    function = excerpt.function.__code__
    own, *inputs = function.co_varnames[: function.co_argcount]
    text = f"if ({_RESULT} := {own}.{RUN}({', '.join(inputs)})) is not None: pass"
    branch: Any = ast.parse(text).body[0]
    taken = copy.copy(statements[-1])
    taken.value = ast.Name(_RESULT, ast.Load())
    for each in (*ast.walk(branch), taken.value):
        ast.copy_location(each, statements[0])
    branch.body, branch.orelse = [taken], statements

    # The whole file is compiled again, so that the twin gets its imports' and its class's effects.
    twin_node = copy.copy(node)
    twin_node.body = [*node.body[: excerpt.start], branch, *node.body[excerpt.stop :]]
    twin_tree = ast.Module([copy.copy(each) for each in tree.body], [])
    for kind in (each for each in twin_tree.body if isinstance(each, ast.ClassDef)):
        kind.body = [twin_node if each is node else each for each in kind.body]
    twin_code = _compile(twin_tree, code)
    assert twin_code is not None
    twin = FunctionType(twin_code, method.__globals__, None, method.__defaults__)
    twin.__kwdefaults__ = method.__kwdefaults__
    return twin
