"""A request may tighten the operator's settings, and never loosen them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from packaging.utils import canonicalize_name

from kernelexec.config import Settings
from kernelexec.config.scope import Request
from kernelexec.config.settings import SCOPES
from kernelexec.errors import InputError
from kernelexec.images.spec import package_name


class ForbiddenError(InputError):
    pass


def tightened(operator: Settings, asked: Mapping[str, Any], extra_packages: Collection[str]) -> dict[str, Any]:
    """The changes to make for a request. `extra_packages` are names that it may install, or `*`."""
    wanted = operator.replace(asked)
    changes = {name: getattr(wanted, name) for name in asked}
    for name, value in changes.items():
        ceiling = getattr(operator, name)
        if SCOPES[name].request is Request.LOWER and ceiling is not None and value > ceiling:
            raise ForbiddenError(f"This server allows {name} up to {ceiling:.15g}.")
    _check_network(operator, wanted)
    if "allow_hosts" in asked:  # Naming hosts narrows the network to them.
        changes.setdefault("allow_internet", False)
    if "packages" in asked:
        _check_packages(set(wanted.packages) - set(operator.packages), extra_packages)
        changes["packages"] = (*operator.packages, *wanted.packages)
    if "env" in asked:
        changes["env"] = operator.env | wanted.env
    return changes


def _check_network(operator: Settings, wanted: Settings) -> None:
    if wanted.allow_internet and not operator.allow_internet:
        raise ForbiddenError("This server does not allow internet access.")
    # Even with the internet allowed, as a named host may be a private one.
    for host in sorted(wanted.allow_hosts):
        without_port = re.sub(r":\d+$", "", host)
        if host not in operator.allow_hosts and without_port not in operator.allow_hosts:
            raise ForbiddenError(f"This server does not allow the host {host}.")


def _check_packages(requirements: set[str], allowed: Collection[str]) -> None:
    allowed_names = set(map(canonicalize_name, allowed))
    for requirement in sorted(requirements):
        if "*" not in allowed and canonicalize_name(package_name(requirement)) not in allowed_names:
            raise ForbiddenError(f"This server does not allow the package {requirement}.")
