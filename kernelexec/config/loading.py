"""Gathers the settings from keywords, variables and a file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from kernelexec.common.reading import read_toml
from kernelexec.config.settings import SCOPES, Settings, validated, without_none
from kernelexec.config.values import BUILT_IN_IMAGES

ENV_PREFIX = "KERNELEXEC_"


def load_settings(config: str | os.PathLike[str] | None = None, **keywords: Any) -> Settings:
    """Keywords win over `KERNELEXEC_*`, which wins over the file `config` or `KERNELEXEC_CONFIG`."""
    config = config or os.environ.get(ENV_PREFIX + "CONFIG")
    from_file = _read_file(Path(config)) if config else {}
    variables = {name: os.environ.get(ENV_PREFIX + name.upper(), "").strip() for name in SCOPES}
    from_variables = {name: text for name, text in variables.items() if text}
    return validated(from_file | from_variables | without_none(keywords))


def _read_file(path: Path) -> dict[str, Any]:
    """Paths in a file are relative to the file, so that it means the same from any folder."""
    given = read_toml(path)
    for name, value in given.items():
        is_built_in_image = name == "image" and str(value).lower() in BUILT_IN_IMAGES
        if name not in SCOPES or not SCOPES[name].is_path or is_built_in_image:
            continue
        if isinstance(value, str):
            given[name] = path.parent / os.path.expanduser(value)
        elif isinstance(value, dict):
            given[name] = {key: path.parent / os.path.expanduser(str(item)) for key, item in value.items()}
    return given
