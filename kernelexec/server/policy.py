"""A request may tighten the operator's settings, and never loosen them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kernelexec.config import Settings
from kernelexec.config.packages import first_refused
from kernelexec.config.scope import Request
from kernelexec.config.settings import SCOPES
from kernelexec.errors import InputError


class ForbiddenError(InputError):
    pass


def tightened(operator: Settings, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to make for a request."""
    wanted = operator.replace(asked)
    changes = {name: getattr(wanted, name) for name in asked}
    for name, value in changes.items():
        ceiling = getattr(operator, name)
        if SCOPES[name].request is Request.LOWER and ceiling is not None and value > ceiling:
            raise ForbiddenError(f"This server allows {name} up to {ceiling:.15g}.")
    _check_network(operator, wanted)
    if "allow_hosts" in asked:  # Naming hosts narrows the network to them.
        changes.setdefault("allow_internet", False)
    _check_packages(operator, wanted)
    for name in asked.keys() & {"packages", "r_packages"}:
        changes[name] = (*getattr(operator, name), *changes[name])
    if "env" in asked:
        changes["env"] = operator.env | wanted.env
    return changes


class OperatorPolicy:
    def __init__(self, operator: Settings) -> None:
        self._operator = operator

    def for_revival(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The operator may have tightened the settings since. Where the session's are now too loose, those hold."""
        changes: dict[str, Any] = {"allow_packages": self._operator.allow_packages}
        for name, value in stored.items():
            if name == "allow_hosts":
                value = [host for host in value if _allows_host(self._operator, host)]
            if name in SCOPES and SCOPES[name].request is not Request.NOTHING:
                with contextlib.suppress(InputError):
                    changes = tightened(self._operator, {name: value}) | changes
        if stored.get("allow_internet") and self._operator.allow_internet:  # Naming hosts has not turned it off.
            changes["allow_internet"] = True
        return changes

    def check_packages(self, packages: Sequence[str], r_packages: Sequence[str]) -> None:
        _check_packages(self._operator, self._operator.replace({"packages": packages, "r_packages": r_packages}))


def _allows_host(operator: Settings, host: str) -> bool:
    return host in operator.allow_hosts or re.sub(r":\d+$", "", host) in operator.allow_hosts


def _check_network(operator: Settings, wanted: Settings) -> None:
    if wanted.allow_internet and not operator.allow_internet:
        raise ForbiddenError("This server does not allow internet access.")
    # Even with the internet allowed, as a named host may be a private one.
    for host in sorted(wanted.allow_hosts):
        if not _allows_host(operator, host):
            raise ForbiddenError(f"This server does not allow the host {host}.")


def _check_packages(operator: Settings, wanted: Settings) -> None:
    packages = set(wanted.packages) - set(operator.packages)
    r_packages = set(wanted.r_packages) - set(operator.r_packages)
    refused = first_refused(packages, r_packages, operator.allow_packages)
    if refused:
        raise ForbiddenError(f"This server does not allow the package {refused}.")
