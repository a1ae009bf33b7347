"""Tells from a request's head whether a front takes it. The server takes any request, so in doubt it does."""

from __future__ import annotations

import re

from kernelexec.common.sizes import KIB

CALL_PATHS = (b"/v1/run", b"/run_code")
_REQUEST_LINES = tuple(b"POST %b HTTP/1." % path for path in CALL_PATHS)
_LONGEST_HEAD = 16 * KIB
_END_OF_HEAD = b"\r\n\r\n"
_FRAMING_HEADER = re.compile(rb"(?i)\n(content-length|transfer-encoding|upgrade)[ \t]*:[ \t]*([^\r\n]*)")
_FOR_A_SANDBOX = re.compile(rb"(?i)\ne2b-sandbox-|\nhost:[ \t]*\d+-")  # E2B's protocol claims these, at any path.
_LENGTH = re.compile(rb"\d{1,15}")


class NotACallError(Exception):
    """Or it is not plain where the request ends."""


def size_of_call(start: bytes | bytearray) -> int | None:
    """The bytes of the request's head and body. None until its head has come."""
    if not any(line.startswith(start[: len(line)]) for line in _REQUEST_LINES):
        raise NotACallError
    end = start.find(_END_OF_HEAD, 0, _LONGEST_HEAD)
    if end < 0 and len(start) < _LONGEST_HEAD:
        return None
    if end < 0 or _FOR_A_SANDBOX.search(start, 0, end):
        raise NotACallError
    match _FRAMING_HEADER.findall(start, 0, end):
        case [(name, value)] if name.lower() == b"content-length" and _LENGTH.fullmatch(value):
            return end + len(_END_OF_HEAD) + int(value)
    raise NotACallError
