"""Turns a cell's text into code objects. Valid Python never goes through IPython's rewriting."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

AS_AWAITABLE = "__as_awaitable__"  # A builtin, once there are tools.
_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


@dataclass(frozen=True)
class Step:
    """Part of a cell. The value that it evaluates to is shown."""

    code: CodeType
    shows_each_value: bool = False  # Through `sys.displayhook`, as at Python's prompt.

    @property
    def awaits(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_COROUTINE)


def parse(code: str, path: str, translate_magics: Callable[[str], str]) -> ast.Module:
    try:
        return _parse(code, path)
    except SyntaxError:
        translated = translate_magics(code)
        is_indented = code.lstrip("\n")[:1].isspace()
        if translated.strip() == code.strip() and not is_indented:
            raise
    # IPython drops leading blank lines, which would move every line number.
    blank_lines = code[: len(code) - len(code.lstrip())].count("\n")
    return _parse("\n" * blank_lines + translated, path)


def _parse(code: str, path: str) -> ast.Module:
    tree: Any = compile(code, path, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree  # type: ignore[no-any-return]


def let_awaits_take_values(tree: ast.Module) -> None:
    """A tool that was called with no loop running has returned its value, which a later cell may still await."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Await) and not isinstance(node.value, ast.Call):
            name = ast.copy_location(ast.Name(AS_AWAITABLE, ast.Load()), node.value)
            node.value = ast.copy_location(ast.Call(name, [node.value], []), node.value)


def steps(tree: ast.Module, code: str, path: str, interactivity: str) -> list[Step]:
    """`interactivity` is IPython's `ast_node_interactivity`: which values are shown."""

    def compiled(node: Any, mode: str) -> Step:
        return Step(compile(node, path, mode, _FLAGS, dont_inherit=True), shows_each_value=mode == "single")

    if not tree.body or interactivity == "none" or _ends_with_semicolon(code, tree.body[-1]):
        return [compiled(tree, "exec")]
    if interactivity == "all":
        return [compiled(ast.Interactive(tree.body), "single")]
    *others, last = tree.body
    before_last = ast.Module(others, [])
    if isinstance(last, ast.Expr):
        return [compiled(before_last, "exec"), compiled(ast.Expression(last.value), "eval")]
    if interactivity == "last":
        return [compiled(before_last, "exec"), compiled(ast.Interactive([last]), "single")]
    name = _assigned_name(last) if interactivity == "last_expr_or_assign" else None
    return [compiled(tree, "exec"), *([compiled(name, "eval")] if name else [])]


def _assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return name
        case ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return name
    return None


def _ends_with_semicolon(code: str, last: ast.stmt) -> bool:
    lines = code.split("\n")
    number = last.end_lineno or 1
    line = lines[number - 1] if number <= len(lines) else ""
    return line.encode()[last.end_col_offset :].lstrip().startswith(b";")
