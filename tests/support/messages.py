"""The warnings and errors in the library's source, found without running it."""

import ast
import functools
import re
from typing import NamedTuple

from support.training import ROOT

_WARNS = re.compile(r"warnings\.warn|_log\.warning", re.IGNORECASE)


class Message(NamedTuple):
    path: str
    line: int
    kind: str
    """The exception's name, or "warning"."""
    text: str
    """With `…` for each part that is filled in at run time."""


@functools.cache
def _trees():
    paths = sorted([*(ROOT / "core/leanadam").rglob("*.py"), *(ROOT / "integrations").rglob("*.py")])
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    return {
        re.sub("^(core/leanadam|integrations)/", "", path.relative_to(ROOT).as_posix()): trees[path] for path in paths
    }


def _assignments(nodes):
    found = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            found.setdefault(node.targets[0].id, []).append(node.value)
    return found


@functools.cache
def _constants():
    return _assignments(node for tree in _trees().values() for node in tree.body)


def _text(node):
    match node:
        case ast.Constant(str() as text):
            return re.sub("%[sd]", "…", text)
        case ast.JoinedStr(parts):
            return "".join(map(_text, parts))
        case ast.FormattedValue(value):
            return _text(value)
        case ast.Name(name) if len(values := _constants().get(name, ())) == 1:
            return _text(values[0])
        case ast.BinOp(left, ast.Add(), right) | ast.IfExp(_, left, right):
            return _text(left) + _text(right)
    return "…"


def _first_arguments(function, wrappers):
    """Each call in it that warns or is raised, with its kind, and with each value that its first argument may have."""
    variables = _assignments(ast.walk(function))
    for node in ast.walk(function):
        call = node.exc if isinstance(node, ast.Raise) else node
        if not isinstance(call, ast.Call) or not call.args or not isinstance(call.func, ast.Name | ast.Attribute):
            continue
        name = ast.unparse(call.func)
        kind = name if call is not node else "warning" if _WARNS.fullmatch(name) else None
        if kind := kind or wrappers.get(name.rpartition(".")[2].removesuffix("_once")):
            for first in variables.get(getattr(call.args[0], "id", None), call.args[:1]):
                yield call, kind, first


def _messages_in(path, tree):
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    wrappers = {  # the module's own functions that are given a message to warn of or to raise
        function.name.removesuffix("_once"): kind
        for function in functions
        for _, kind, first in _first_arguments(function, {})
        if getattr(first, "id", None) in [each.arg for each in function.args.args]
    }
    for function in functions:
        for call, kind, first in _first_arguments(function, wrappers):
            yield Message(path, call.lineno, kind, " ".join(map(_text, [first, *call.args[1:]])))


def messages():
    """Those that have words of their own, and don't just pass another's on."""
    found = {message for path, tree in _trees().items() for message in _messages_in(path, tree)}
    return sorted(message for message in found if re.search(r"\w \w", message.text))


def all_texts():
    """Every string but the docstrings."""
    docstrings = set()
    for node in (node for tree in _trees().values() for node in ast.walk(tree)):
        if isinstance(node, ast.Expr):
            docstrings.add(node.value)
        elif isinstance(node, (ast.Constant, ast.JoinedStr)) and node not in docstrings:
            yield _text(node)
