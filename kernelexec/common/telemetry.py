"""Traces of what happened: log records, and OpenTelemetry spans.

Neither may hold code, a file's name or content, or a secret. An error's message could hold any of
these, so an error is given by its type and number.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

_HAS_PROVIDER_VARIABLE = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ


def new_id() -> str:
    """Tells one sandbox from another in the log. It grants nothing."""
    return secrets.token_hex(4)


def id_of_secret(secret: str) -> str:
    """Stands in the log for an id that does grant something, such as a session's."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:8]


def error_name(error: BaseException) -> str:
    code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
    return f"{type(error).__name__} {code}" if code else type(error).__name__


class ignoring:
    """`contextlib.suppress` that leaves a record. `action` completes "Ignored SomeError while ..."."""

    def __init__(self, errors: type[Exception] | tuple[type[Exception], ...], log: logging.Logger, action: str) -> None:
        self._errors = errors
        self._log = log
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, self._errors):
            return False
        self._log.debug("Ignored %s while %s", error_name(error), self._action)
        return True


def _is_tracing() -> bool:
    # A program that has set up tracing has imported the API, so the others need not wait for that import.
    if "opentelemetry.trace" not in sys.modules and not _HAS_PROVIDER_VARIABLE:
        return False
    try:
        from opentelemetry import trace
    except ImportError:
        return False
    # FastAPI imports it for every server, and even a span that goes nowhere takes time.
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@contextlib.contextmanager
def span(name: str, **attributes: str | int | float) -> Iterator[dict[str, Any]]:
    """A span around the block. What the block puts in the dictionary becomes attributes too."""
    if not _is_tracing():
        yield {}
        return
    from opentelemetry import trace

    tracer = trace.get_tracer("kernelexec")
    with tracer.start_as_current_span(
        f"kernelexec.{name}", record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield attributes
        except Exception as error:
            current.set_status(trace.StatusCode.ERROR)
            current.set_attribute("error.type", type(error).__name__)
            raise
        finally:
            current.set_attributes({f"kernelexec.{key}": value for key, value in attributes.items()})
