"""The operator's package index and certificates, as uv in a sandbox needs to be told them."""

from __future__ import annotations

import configparser
import math
import os
import re
import ssl
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernelexec.errors import PackageError
from kernelexec.images.program import Program

_UV_FOR_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "timeout": "UV_HTTP_TIMEOUT",
    "proxy": "ALL_PROXY",
}
_PASSED_ON = re.compile(
    r"UV_(DEFAULT_INDEX|INDEX.*|EXTRA_INDEX_URL|FIND_LINKS|INSECURE_HOST|HTTP_.*|EXCLUDE_NEWER)"
    r"|(?i:(https?|all|no)_proxy)"
)
_PIPS_WORDS_FOR_TRUE = ("y", "yes", "t", "true", "on", "1")
_OUTPUT_CHARACTERS = 4000
_PLACES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _pip_options() -> dict[str, str]:
    files = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        Path.home() / ".pip/pip.conf",
        _config_home() / "pip/pip.conf",
        Path(sys.prefix, "pip.conf"),
    ]
    named = os.environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser(strict=False)
    parser.read([] if named == os.devnull else [*map(str, files), named], encoding="utf-8-sig")
    options: dict[str, str] = {}
    for section in ("global", "install"):
        if parser.has_section(section):
            options |= parser[section]
    for name, value in os.environ.items():
        if name.startswith("PIP_"):
            options[name.removeprefix("PIP_").lower()] = value
    return {key.replace("_", "-"): " ".join(value.split()) for key, value in options.items()}


def certificates() -> Path | None:
    """The certificate bundle that this machine trusts."""
    named = (
        os.environ.get("SSL_CERT_FILE"),
        os.environ.get("REQUESTS_CA_BUNDLE"),
        _pip_options().get("cert"),
    )
    paths = (Path(name) for name in (*named, ssl.get_default_verify_paths().cafile) if name)
    return next((path.resolve() for path in paths if path.is_file()), None)


def with_index(program: Program) -> Program:
    """`program`, with the network and all that uv needs to reach the operator's index."""
    env = _uv_variables() | {"XDG_CONFIG_HOME": "/run/uv", "XDG_CONFIG_DIRS": "/run/uv-system", "NETRC": "/run/netrc"}
    files = {
        "/etc/resolv.conf": Path("/etc/resolv.conf"),
        "/etc/hosts": Path("/etc/hosts"),
        "/run/uv/uv/uv.toml": Path(os.environ.get("UV_CONFIG_FILE") or _config_home() / "uv/uv.toml"),
        "/run/uv-system/uv/uv.toml": Path("/etc/uv/uv.toml"),
        "/run/netrc": Path(os.environ.get("NETRC") or Path.home() / ".netrc"),
    }
    bundle = certificates()
    if bundle:
        env["SSL_CERT_FILE"] = "/run/certificates.pem"
        files["/run/certificates.pem"] = bundle
    for name in env.keys() & set(_PLACES):
        separator = "," if name == "UV_FIND_LINKS" else " "
        places = [_shown(place, files) for place in env[name].split(separator)]
        env[name] = separator.join(filter(None, places))
    readable = {target: source.resolve() for target, source in files.items() if source.exists()}
    env = {name: value for name, value in env.items() if value}
    return replace(program, network=True, env={**env, **program.env}, readable={**readable, **program.readable})


def _uv_variables() -> dict[str, str]:
    """pip's options in uv's words. uv's own variables win."""
    pip = _pip_options()
    env = {variable: pip[option] for option, variable in _UV_FOR_PIP.items() if pip.get(option)}
    if "UV_FIND_LINKS" in env:
        env["UV_FIND_LINKS"] = env["UV_FIND_LINKS"].replace(" ", ",")
    if "UV_HTTP_TIMEOUT" in env:
        env["UV_HTTP_TIMEOUT"] = _whole_seconds(env["UV_HTTP_TIMEOUT"])
    if pip.get("no-index", "").lower() in _PIPS_WORDS_FOR_TRUE:
        env["KERNELEXEC_NO_INDEX"] = "1"  # uv has only a flag for it, which guest/install_packages.py adds.
    if "UV_EXTRA_INDEX_URL" in env:
        env["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # What that option means to pip.
    return env | {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


def _whole_seconds(text: str) -> str:
    try:
        return str(max(1, math.ceil(float(text))))
    except (ValueError, OverflowError):
        raise PackageError(f"pip's timeout is {text!r}, which is not a number of seconds. Correct it.") from None


def _shown(place: str, files: dict[str, Path]) -> str | None:
    """Add an index that is a local folder to `files`. As pip does, pass over one that is not there."""
    if not place.startswith(("/", "file:")):
        return place
    folder = Path(unquote(urlsplit(place).path))
    if not folder.exists():
        return None
    # The pages of a simple index link to files beside it.
    shown = folder.parent if folder.name == "simple" else folder
    files[str(shown)] = shown
    return place


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def readable_output(text: str) -> str:
    """The end of an installer's output, for an error message."""
    return without_credentials(text)[-_OUTPUT_CHARACTERS:].rstrip()
