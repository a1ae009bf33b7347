"""IRkernel words a warning in its own way, with quotes that depend on the locale. This reads Rscript's way too."""

from __future__ import annotations

import re

# The call is left out: IRkernel shows its own `eval` for a warning from the top level.
_IRKERNEL = re.compile(r"""(?m)^Warning message(?: in .{0,2000}?)?:\n[“"]((?s:.{0,9000}?))[”"]$""")
_RSCRIPT_HEADING = re.compile(r"(?m)^(?:In addition: )?Warning messages?:\n")
_RSCRIPT_CALL = re.compile(r"(?m)^(?:\d+: In .{0,2000}? :\s+|In .{0,2000}? :\s+|\d+: )")


def bare_warnings(stderr: str) -> str:
    """The text with only the message of each warning left."""
    before, *warnings = _RSCRIPT_HEADING.split(_IRKERNEL.sub(r"\1", stderr))
    messages = (_RSCRIPT_CALL.sub("", text) for text in warnings)
    return "".join(f"{line.rstrip()}\n" for line in "".join([before, *messages]).splitlines())
