"""A request may tighten the operator's settings, and never loosen them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from packaging.utils import canonicalize_name

from ..config import Settings
from ..errors import InputError
from ..images.spec import package_name

_CEILINGS = (
    "memory", "disk", "cpus", "processes", "open_files", "max_files", "max_output_chars", "max_stream_chars",
    "max_attachments", "max_attachment_bytes",
)  # fmt: skip


class ForbiddenError(InputError):
    pass


def tightened(
    operator: Settings, asked: Mapping[str, Any], extra_packages: Collection[str]
) -> dict[str, Any]:
    """The changes to make for a request. `extra_packages` are names that it may install, or `*`."""
    wanted = operator.replace(asked)
    changes = {name: getattr(wanted, name) for name in asked}
    for name in (*_CEILINGS, "timeout"):
        if name in asked and (ceiling := getattr(operator, name)) is not None and changes[name] > ceiling:
            raise ForbiddenError(f"This server allows {name} up to {ceiling:.15g}.")
    if wanted.allow_internet and not operator.allow_internet:
        raise ForbiddenError("This server does not allow internet access.")
    # Even with the internet allowed, as a named host may be a private one.
    allowed = set(operator.allow_hosts)
    if others := [host for host in wanted.allow_hosts if not allowed & {host, re.sub(r":\d+$", "", host)}]:
        raise ForbiddenError(f"This server does not allow the host {min(others)}.")
    if "allow_hosts" in asked:
        changes.setdefault("allow_internet", False)
    for requirement in set(wanted.packages) - set(operator.packages):
        if "*" not in extra_packages and canonicalize_name(package_name(requirement)) not in map(
            canonicalize_name, extra_packages
        ):
            raise ForbiddenError(f"This server does not allow the package {requirement}.")
    if "packages" in asked:
        changes["packages"] = (*operator.packages, *wanted.packages)
    if "env" in asked:
        changes["env"] = operator.env | wanted.env
    return changes
