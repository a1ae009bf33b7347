"""What the kernel changes in bash_kernel's display helpers, each with its reason."""

import base64
import os
from pathlib import Path
from typing import Any

from bash_kernel.display import CONTENT_DATA_PREFIXES, build_cmds


def helper_functions() -> str:
    """Theirs print a line that names a file. Here it goes to the kernel, which answers once the display is out."""
    functions: str = build_cmds()
    return functions.replace(">&2", '>&"$__kernel_reports"; builtin read -r -u "$__kernel_answers" _')


def accept_jpeg() -> None:
    """Their reader turns it away."""
    for content_type in CONTENT_DATA_PREFIXES.values():
        if content_type["capability"] == "image":
            content_type["display_data_fn"] = _read_image


def _read_image(filename: str) -> dict[str, Any]:
    import filetype  # type: ignore[import-not-found]

    data = Path(filename).read_bytes()
    os.unlink(filename)
    return {"data": {filetype.image_match(data).mime: base64.b64encode(data).decode()}, "metadata": {}}
