"""Every failure as an answer of one form: `{"error": {"type": ..., "message": ...}}`."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

import kernelexec
from kernelexec import errors
from kernelexec.common.reading import explain
from kernelexec.config.settings import SCOPES
from kernelexec.server import models
from kernelexec.server.policy import ForbiddenError

CLIENT_GONE = 499  # As nginx logs it. No client sees it.
_PROBLEMS_SHOWN = 20
# A subclass comes before its base.
_STATUSES: dict[type[Exception], HTTPStatus] = {
    ForbiddenError: HTTPStatus.FORBIDDEN,
    errors.MissingFileError: HTTPStatus.NOT_FOUND,
    errors.UnknownSessionError: HTTPStatus.NOT_FOUND,
    errors.ClosedError: HTTPStatus.GONE,
    errors.InputError: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.PackageError: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.CapacityError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.KernelExecError: HTTPStatus.SERVICE_UNAVAILABLE,
}
_SHARED_PATHS = {
    r"/v1/sessions": "GET, POST",
    r"/v1/sessions/[^/]*": "DELETE, GET",
    r"/v1/sessions/[^/]*/files": "GET, POST",
    r"(?s)/v1/sessions/[^/]*/files/.*": "GET, PUT",
}


def failure(status: int, kind: str, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    text = message.encode(errors="replace").decode()
    return JSONResponse({"error": {"type": kind, "message": text}}, status, headers)


def status_of(error: Exception) -> HTTPStatus:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def response_for(error: Exception) -> Response:
    """The client raises the exception of that name, so it is given the nearest public one."""
    status = status_of(error)
    public_kind = next(kind for kind in type(error).__mro__ if kind.__name__ in kernelexec.__all__)
    headers = {"Retry-After": "1"} if status == HTTPStatus.TOO_MANY_REQUESTS else None
    return failure(status, public_kind.__name__, str(error), headers)


def _invalid_request(_: Request, error: Any) -> Response:
    # A problem's place starts with "body" or "query".
    problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()[:_PROBLEMS_SHOWN]]
    extra_names = [problem["loc"][0] for problem in problems if problem["type"] == "extra_forbidden"]
    for name in extra_names:
        if name in SCOPES or name == "tools":
            return failure(HTTPStatus.FORBIDDEN, "InputError", f"{name} cannot be set by this request.")
    message = f"Bad request: {explain(problems, models.Call.model_fields)}"
    if isinstance(error.body, bytes | str):
        message += " Send JSON, with `Content-Type: application/json`."
    return failure(HTTPStatus.UNPROCESSABLE_ENTITY, "InputError", message)


def _refused_by_framework(request: Request, error: Any) -> Response:
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:  # Starlette names only the first route of a path.
        verbs = next((verbs for path, verbs in _SHARED_PATHS.items() if re.fullmatch(path, request.url.path)), None)
        error.headers = {"Allow": verbs} if verbs else error.headers
    is_bad_input = error.status_code in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return failure(error.status_code, "InputError" if is_bad_input else "RemoteError", error.detail, error.headers)


def add_error_handlers(app: FastAPI) -> None:
    app.add_exception_handler(errors.KernelExecError, lambda _, error: response_for(error))
    app.add_exception_handler(RequestValidationError, _invalid_request)
    app.add_exception_handler(HTTPException, _refused_by_framework)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=CLIENT_GONE))
