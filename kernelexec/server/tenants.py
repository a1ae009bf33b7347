"""Who may use the server. Each tenant has a token, and sessions and quotas of its own."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, ValidationError

from kernelexec.common.reading import explain, normal_keys, read_toml
from kernelexec.errors import InputError

_QUOTAS = {"concurrency", "queue_size", "max_sessions", "max_parked_bytes"}


def checked_token(token: str) -> str:
    if not (token.strip() and token.isascii() and token.strip().isprintable()):
        raise InputError("The token must be plain ASCII, and not empty")
    return token.strip()


class Tenant(BaseModel):
    """One token's share of a server. A quota that is not set is the server's own, but for `max_sessions`.

    Attributes:
        name: Small letters, digits and `_`. It names the tenant's folder in `state_dir`, so its token can change.
        token: What its requests send.
        concurrency: Its cells that run at once.
        queue_size: Its cells that may wait for that.
        max_sessions: Its sessions that are awake at once. By default, an equal share of the server's.
        max_parked_bytes: The disk that its parked sessions take.
        list_sessions: Whether it may list its sessions, and so reach those of all who share its token.
        read_metrics: Whether it may read `/metrics`, which count all tenants together.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str = Field(pattern=r"^[a-z0-9_]{1,64}$")
    token: Annotated[str, AfterValidator(checked_token)] = Field(repr=False)
    concurrency: int | None = Field(default=None, ge=1)
    queue_size: int | None = Field(default=None, ge=0)
    max_sessions: int | None = Field(default=None, ge=0)
    max_parked_bytes: ByteSize | None = None
    list_sessions: bool = False
    read_metrics: bool = False

    @property
    def quotas(self) -> dict[str, Any]:
        """As settings."""
        return self.model_dump(include=_QUOTAS, exclude_none=True)


def key_of_token(token: bytes) -> bytes:
    """Tokens are looked up by this, so that the time taken tells nothing of them."""
    return hashlib.sha256(token).digest()


def check_distinct(tenants: Sequence[Tenant]) -> None:
    names_by_token: dict[str, str] = {}
    for tenant in tenants:
        if tenant.token in names_by_token:
            raise InputError(f"The tenants {names_by_token[tenant.token]} and {tenant.name} have the same token.")
        names_by_token[tenant.token] = tenant.name


def load_tenants(path: str | os.PathLike[str]) -> list[Tenant]:
    """Read a TOML file that has a table for each tenant.

    Raises:
        InputError: The file cannot be read, or a tenant is not valid.
    """
    tenants = []
    for name, table in read_toml(Path(path)).items():
        if not isinstance(table, dict):
            raise InputError(f'{path}: {name} must be a table, as in [{name}] followed by token = "...".')
        try:
            tenants.append(Tenant.model_validate(normal_keys(table, Path(path)) | {"name": name}))
        except ValidationError as error:
            raise InputError(f"{path}, tenant {name}: {explain(error.errors(), Tenant.model_fields)}") from None
    if not tenants:
        raise InputError(f"{path} names no tenant.")
    return tenants
