"""An interpreter on a server."""

from __future__ import annotations

import os
import re
from typing import Unpack

from kernelexec.api.blocking import Interpreter
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.keeping.served import ServedKeeper
from kernelexec.backends.http.backend import HttpBackend
from kernelexec.config.keywords import CallKeywords
from kernelexec.config.settings import without_none
from kernelexec.errors import InputError

_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?")


def connect(url: str, *, token: str | None = None, **settings: Unpack[CallKeywords]) -> Interpreter:
    """Return an `Interpreter` whose cells run on `kernelexec serve`. It works on any system.

    Nothing is sent until its first use. Its methods then raise `RemoteError` if the server cannot be
    reached or refuses the token, and never send a cell twice.

    Args:
        url: Such as `http://127.0.0.1:8000`.
        token: The server's token. By default, `KERNELEXEC_TOKEN`.
        **settings: For every call and session. They may tighten the server's settings, and never loosen them.

    Raises:
        InputError: The URL is malformed, or there is no token.
    """
    return Interpreter.over(connect_async(url, token=token, **settings))


def connect_async(url: str, *, token: str | None = None, **settings: Unpack[CallKeywords]) -> AsyncInterpreter:
    """Return an `AsyncInterpreter` whose cells run on `kernelexec serve`. The arguments are those of `connect`."""
    base_url = url.rstrip("/")
    if not _URL.fullmatch(url) or base_url.endswith("/v1"):
        raise InputError(f"{url!r} is not a URL such as 'http://127.0.0.1:8000', with no user name and no /v1.")
    secret = (token or os.environ.get("KERNELEXEC_TOKEN", "")).strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise InputError("The server's token is needed, in plain ASCII: pass token=, or set KERNELEXEC_TOKEN.")
    return AsyncInterpreter.over(lambda: ServedKeeper(HttpBackend(base_url, secret, without_none(settings))))
