"""Why bubblewrap cannot work on this machine, and what to do about it."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

from kernelexec.sandbox import apparmor

_OLDEST_KERNEL = (5, 8)  # For setns on a pidfd.
_OR_DOCKER = "or install Docker or Podman and `pip install 'kernelexec[docker]'`"


def unsupported_system() -> str | None:
    if sys.platform != "linux":
        return (
            f"sandboxes need Linux, and this is {platform.system()}. Run `kernelexec serve` on Linux "
            "(a VM or WSL2 will do), and use `kernelexec.connect(url)` from here."
        )
    return None


def blocked_because(root: Path = Path("/"), release: str | None = None) -> str | None:
    """The likely cause once bubblewrap has failed, with its fix."""

    def setting(name: str) -> str | None:
        path = root / "proc/sys" / name
        return path.read_text().strip() if os.access(path, os.R_OK) else None

    release = release or platform.release()
    if release.endswith("-Microsoft"):
        return "WSL1 has no user namespaces. Switch to WSL2 with `wsl --set-version <distribution> 2`."
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        return f"Linux {release} is too old. Upgrade to 5.8 or later, {_OR_DOCKER}."
    is_restricted = setting("kernel/apparmor_restrict_unprivileged_userns") == "1"
    if any((root / name).exists() for name in (".dockerenv", "run/.containerenv", "var/run/secrets/kubernetes.io")):
        profile = apparmor.CONTAINER_PROFILE if is_restricted else "unconfined"
        advice = (
            "this container does not allow user namespaces with a /proc of their own. Start it with `--security-opt "
            f"seccomp=unconfined --security-opt apparmor={profile} "
            "--security-opt systempaths=unconfined`. For Kubernetes, see docs/ray.md."
        )
        if is_restricted:
            advice += (
                "\nIts host refuses them even to an unconfined container. So first run this there, as root. It allows "
                f"them to every program of a container that is given that profile.\n\n{apparmor.container_script()}"
            )
        return advice
    if is_restricted:
        return (
            "AppArmor blocks user namespaces for this program. Run `kernelexec doctor --install-apparmor`, "
            f"which lets this user have them through one copy of bwrap, {_OR_DOCKER}."
        )
    for name, value in (("user/max_user_namespaces", 15000), ("kernel/unprivileged_userns_clone", 1)):
        if setting(name) == "0":
            switch = f"sudo sysctl -w {name.replace('/', '.')}={value}"
            return f"user namespaces are switched off. Switch them on with `{switch}`, {_OR_DOCKER}."
    return None
