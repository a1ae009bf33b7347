"""An image spec: the TOML file that says what an image holds."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from kernelexec.common.reading import explain, read_toml
from kernelexec.config.settings import Entries
from kernelexec.config.values import BUILT_IN_IMAGES
from kernelexec.errors import InputError
from kernelexec.images.first_release import BUILT_IN_PACKAGES

CONDA_FORGE = "conda-forge"
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout has it beside the package.
_SPECS = next(path for path in (_PACKAGE / "sandbox_images", _PACKAGE.parent / "sandbox_images") if path.is_dir())


class _SpecFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: Literal[1] = 1
    extends: str = "standard"
    channel: str = CONDA_FORGE
    conda: Entries = ()
    pip: Entries = ()
    optional_pip: Entries = ()
    trusted: bool = True


@dataclass(frozen=True)
class Spec:
    path: Path
    base: Spec | None
    channel: str
    conda: tuple[str, ...]  # With those of the base, as is `pip`.
    pip: tuple[str, ...]
    is_trusted: bool = True  # If not, the host runs none of its programs.
    optional_pip: tuple[str, ...] = ()  # Installed without what they depend on, if the index can be reached.

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def is_built_in(self) -> bool:
        return self.path.parent == _SPECS.resolve()

    @property
    def built_in_base(self) -> Spec:
        """The nearest built-in spec, which may be this one."""
        if self.base is None or self.is_built_in:
            return self
        return self.base.built_in_base

    @property
    def digest(self) -> str:
        """What a lock is valid for. A user's lock outlives a change to the built-in spec beneath it."""
        base = self.built_in_base
        return self._digest_over(self.conda if base is self else (f"extends {base.name}",))

    @property
    def first_digest(self) -> str:
        """The digest in a lock of kernelexec 0.1, which covered the built-in packages of that release."""
        return self._digest_over(BUILT_IN_PACKAGES.get(self.built_in_base.name, ()))

    def _digest_over(self, base_entries: tuple[str, ...]) -> str:
        own_entries = self.conda[len(self.built_in_base.conda) :]
        content = json.dumps([self.channel, sorted(base_entries + own_entries)])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement.rpartition("::")[2])[0].lower()


def package_names(spec: Spec) -> list[str]:
    return [package_name(requirement) for requirement in spec.conda]


def load_spec(image: str, children: tuple[Path, ...] = ()) -> Spec:
    path = (_SPECS / f"{image}.toml" if image in BUILT_IN_IMAGES else Path(image)).resolve()
    if not path.is_file():
        raise InputError(f"There is no image spec at {image}. Use 'standard', 'slim', 'full' or a TOML file's path.")
    if path in children:
        raise InputError(f"The image spec {path} extends itself.")
    try:
        file = _SpecFile.model_validate(read_toml(path))
    except ValidationError as error:
        raise InputError(f"Bad image spec {path}: {explain(error.errors(), _SpecFile.model_fields)}") from None
    if path == (_SPECS / "slim.toml").resolve():
        return Spec(path, None, file.channel, file.conda, file.pip)
    built_in = file.extends.strip().lower()
    base = load_spec(built_in if built_in in BUILT_IN_IMAGES else str(path.parent / file.extends), (*children, path))
    is_trusted = file.trusted and base.is_trusted
    optional_pip = base.optional_pip + file.optional_pip
    return Spec(path, base, file.channel, base.conda + file.conda, base.pip + file.pip, is_trusted, optional_pip)
