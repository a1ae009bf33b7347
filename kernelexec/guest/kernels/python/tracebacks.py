"""Tracebacks as a script would print them."""

import os
import traceback

_KERNEL_FOLDERS = ("/kernelexec_guest/", "/_sandbox_site/", "/IPython/", "/ipykernel/")
_ASYNCIO_FOLDER = f"{os.path.dirname(os.__file__)}/asyncio/"
_LONGEST_TRACEBACK = 200_000


def user_traceback(error: BaseException) -> list[str]:
    """The lines that Python prints, less the kernel's frames."""
    try:
        return _formatted(error)
    except Exception:  # The traceback module imports others, in whose place the workspace may have a file.
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        places = [f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in frames]
        own_places = [place for place in places if not _is_kernels(place)]
        return [
            "Traceback (most recent call last):",
            *own_places,
            f"{type(error).__name__}: {message(error)}",
        ]


def message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _is_kernels(path: str) -> bool:
    return any(folder in path for folder in _KERNEL_FOLDERS)


def _formatted(error: BaseException) -> list[str]:
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = _user_frames(part.stack)
        pending += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    text = "".join(report.format())
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters cut]\n{text[-half:]}"
    return text.rstrip("\n").split("\n")


def _user_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    frames = [frame for frame in stack if not _is_kernels(frame.filename)]
    while frames and frames[0].filename.startswith(_ASYNCIO_FOLDER):  # The loop under a top-level await.
        del frames[0]
    return frames
