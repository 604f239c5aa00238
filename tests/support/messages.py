"""The warnings and errors in the library's source, found without running it."""

import ast
import functools
import re
from typing import NamedTuple

from support.training import ROOT

# With the library's own functions that take a message.
_WARNS = re.compile(r"warnings\.warn|_log\.warning|_warn_once", re.IGNORECASE)
_REFUSES = re.compile(r".+\._refuse")


class Message(NamedTuple):
    path: str
    line: int
    call: str
    """The exception, or the function that warns."""
    text: str
    """With `…` for each part that is filled in at run time."""

    @property
    def is_warning(self):
        return bool(_WARNS.fullmatch(self.call))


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


def _messages_in(path, function):
    variables = _assignments(ast.walk(function))
    for node in ast.walk(function):
        call = node.exc if isinstance(node, ast.Raise) else node
        if not isinstance(call, ast.Call) or not call.args or not isinstance(call.func, ast.Name | ast.Attribute):
            continue
        name = ast.unparse(call.func)
        if isinstance(node, ast.Raise) or _WARNS.fullmatch(name) or _REFUSES.fullmatch(name):
            for first in variables.get(getattr(call.args[0], "id", None), call.args[:1]):
                text = " ".join(map(_text, [first, *call.args[1:]]))
                yield Message(path, node.lineno, name, text)


@functools.cache
def messages():
    """Those that have words of their own, and don't just pass another's on."""
    found = {
        message
        for path, tree in _trees().items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for message in _messages_in(path, function)
    }
    return sorted(message for message in found if re.search(r"\w \w", message.text))


def all_texts():
    """Every string but the docstrings."""
    docstrings = set()
    for node in (node for tree in _trees().values() for node in ast.walk(tree)):
        if isinstance(node, ast.Expr):
            docstrings.add(node.value)
        elif isinstance(node, (ast.Constant, ast.JoinedStr)) and node not in docstrings:
            yield _text(node)
