"""An image's record: its spec and lock, as a notebook stores them, and the way back to a spec.

A notebook is not trusted. So a spec that is made from one names only conda-forge, builds nothing from
source, and is marked so that the host runs none of its programs.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from kernelexec.common.reading import explain
from kernelexec.config.values import BUILT_IN_IMAGES
from kernelexec.errors import InputError
from kernelexec.images.index import without_credentials
from kernelexec.images.lock import Package, conda_platform, read_lock, write_lock
from kernelexec.images.spec import CONDA_FORGE, Spec, load_spec, package_name
from kernelexec.images.staging import make_folder, make_once

ImageRecord = dict[str, Any]
_FIELDS = ("name", "version", "build", "subdir", "format", "size", "sha256")  # On one line for each package.
_Word = Annotated[str, Field(pattern=r"^\w[\w.+!-]{0,200}$")]  # Each becomes part of a URL.


def locked_versions(record: ImageRecord) -> dict[str, str]:
    return {name: version for name, version, *_ in map(str.split, record["lock"])}


def _fields_of(line: object) -> object:
    return dict(zip(_FIELDS, line.split(), strict=True)) if isinstance(line, str) else line


def record_of(spec: Spec, packages: list[Package]) -> ImageRecord:
    is_named_channel = "/" not in spec.channel  # A URL may hold a token.
    return {
        "name": spec.name,
        "channel": spec.channel if is_named_channel else "(a URL)",
        "conda": [without_credentials(entry) for entry in spec.conda],
        "pip": [without_credentials(entry) for entry in spec.pip],
        "platform": conda_platform(),
        "lock": [" ".join(str(package[name]) for name in _FIELDS) for package in packages],  # type: ignore[literal-required]
    }


class _LockedPackage(BaseModel, defer_build=True):
    name: _Word
    version: _Word
    build: _Word
    subdir: Literal["noarch", "linux-64", "linux-aarch64"]
    format: Literal["conda", "tar.bz2"]
    size: Annotated[int, Field(ge=0)]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Record(BaseModel, defer_build=True):
    channel: str
    conda: list[str]
    pip: list[str]
    platform: str
    lock: Annotated[list[Annotated[_LockedPackage, BeforeValidator(_fields_of)]], Field(min_length=1)]


def spec_from(given: object, cache: Path) -> tuple[str, list[str]]:
    """The `image` setting for a record, and its pip entries, which are left out of that image."""
    if given is None:
        raise InputError("The notebook has no record of its image's spec and lock. Choose an image with --image.")
    try:
        record = _Record.model_validate(given)
    except ValidationError as error:
        raise InputError(f"The record of the image is broken: {explain(error.errors()[:3])}") from None
    if record.channel != CONDA_FORGE:
        raise InputError(
            f"The recorded image comes from the channel {record.channel!r:.100}, and a notebook may not choose one. "
            "Pass that image's own spec with --image."
        )
    if record.platform != conda_platform():
        raise InputError(f"The recorded image is for {record.platform!r:.100}, and this machine is {conda_platform()}.")
    packages = [Package(**package.model_dump()) for package in record.lock]  # type: ignore[typeddict-item]
    for name in BUILT_IN_IMAGES:
        if read_lock(load_spec(name)) == packages:
            return name, record.pip
    # The lock decides what is installed. The spec's names only tell a model what there is.
    names = sorted(set(map(package_name, record.conda)) & {package["name"] for package in packages})

    def write(draft: Path, _lock: int) -> None:
        (draft / "recorded.toml").write_text(f'extends = "slim"\ntrusted = false\nconda = {json.dumps(names)}\n')
        write_lock(load_spec(str(draft / "recorded.toml")), packages)

    folder = cache / "recorded" / hashlib.sha256(json.dumps([names, packages]).encode()).hexdigest()[:24]
    make_folder(folder.parent)
    make_once(folder, write)
    return str(folder / "recorded.toml"), record.pip
