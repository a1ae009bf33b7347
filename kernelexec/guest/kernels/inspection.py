"""Finds the name that Shift-Tab asks about, for the languages whose kernels cannot."""

import re


def name_at(code: str, cursor: int, pattern: str) -> str:
    """The function whose brackets the cursor is in, or else the name that it is in or after."""
    start = code.rfind("\n", 0, cursor) + 1
    name = ""
    open_calls: list[str] = []
    for token in re.finditer(rf"{pattern}|[()]", code[start:].partition("\n")[0]):
        if start + token.start() >= cursor and name:
            break
        if token[0] == "(":
            open_calls.append(name)
        elif token[0] == ")":
            del open_calls[-1:]
        else:
            name = token[0]
    return open_calls[-1] if open_calls else name
