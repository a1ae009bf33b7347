"""Turns a conda prefix at ROOT/usr into a whole root file system."""

from __future__ import annotations

import shutil
from pathlib import Path

from .program import LINKS, SANDBOX_USER

_FILES = {
    "etc/passwd": f"root:x:0:0::/:/bin/false\nuser:x:{SANDBOX_USER}:{SANDBOX_USER}::/home/user:/bin/bash\n",
    "etc/group": f"root:x:0:\nuser:x:{SANDBOX_USER}:\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "etc/hostname": "sandbox\n",
    "etc/resolv.conf": "",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/protocols": "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\n",
    "etc/os-release": 'NAME="kernelexec"\nID=kernelexec\nPRETTY_NAME="kernelexec image (conda-forge)"\n',
    "etc/timezone": "UTC\n",
}
_INNER_LINKS = {
    "usr/bin/sh": "bash",
    "etc/localtime": "../usr/share/zoneinfo/UTC",
    "etc/mtab": "../proc/self/mounts",
    "etc/ssl/certs/ca-certificates.crt": "../../../usr/ssl/cacert.pem",
}
_MOUNT_POINTS = ("proc", "dev", "run", "tmp", "work", "home/user", "opt/kernelexec", "opt/packages")
# Each regional font has every CJK glyph, so one of the ten is enough.
_UNUSED = (
    "usr/fonts/NotoSansMonoCJK*", "usr/fonts/NotoSansCJK[hjkt]*", "usr/share/man", "usr/share/doc",
    "usr/share/info", "usr/man", "usr/__clobbers__", "usr/*/sysroot/usr/lib64/locale",
    "usr/*/sysroot/usr/share",
)  # fmt: skip


def complete(root: Path) -> None:
    """Only adds and removes: the files are hard links into the package cache, and must not change."""
    sysroot = next(root.glob("usr/*-conda-linux-gnu/sysroot"))
    shutil.copytree(sysroot / "lib64", root / "usr/lib64", symlinks=True, dirs_exist_ok=True)
    shutil.copytree(sysroot / "usr/lib64/gconv", root / "usr/lib64/gconv")
    # Scripts ask for en_US by habit, and fail if there is no such locale.
    for locale in ("C.utf8", "en_US.utf8"):
        shutil.copytree(sysroot / "usr/lib64/locale/C.utf8", root / "usr/lib/locale" / locale)
    for tool in ("getconf", "getent", "iconv", "ldd", "locale"):
        if not (root / "usr/bin" / tool).exists():
            shutil.copy(sysroot / "usr/bin" / tool, root / "usr/bin")
    loader = next(root.glob("usr/lib64/ld-linux*")).name
    links = _INNER_LINKS | {f"usr/lib/{loader}": f"../lib64/{loader}"}
    for name, target in (links | {name[1:]: target for name, target in LINKS.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if not (root / name).exists():
            (root / name).symlink_to(target)
    for name, text in _FILES.items():
        (root / name).write_text(text)
    for name in _MOUNT_POINTS:
        (root / name).mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in _UNUSED for path in list(root.glob(pattern))):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
