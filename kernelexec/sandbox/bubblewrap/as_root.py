"""Starts the outer sandbox for a root host, when its folders are closed to the sandbox's user.

Run as a script with the standard library alone. In a mount namespace of its own, it attaches each
folder where that user can reach it, then becomes the user and runs the command.
"""

import ctypes
import json
import os
import sys

STAGE = "/sys"  # Any folder that always exists, and that neither bwrap nor a source needs.
_libc = ctypes.CDLL(None, use_errno=True)
# Linux's own names and numbers.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 4
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_IDMAP = 1, 0x100000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000


def _checked(result: int, action: str) -> int:
    if result < 0:
        sys.exit(f"Cannot {action}: {os.strerror(ctypes.get_errno())}")
    return result


def _namespace_mapping(owner: os.stat_result, user: int) -> int:
    """A descriptor of a user namespace in which the owner is the user. A child exists only to make it."""
    is_ready, is_ready_end = os.pipe()
    is_done, is_done_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(is_done_end)
        _libc.unshare(_CLONE_NEWUSER)
        os.close(is_ready_end)
        os.read(is_done, 1)
        os._exit(0)
    os.close(is_ready_end)
    os.read(is_ready, 1)
    for name, owner_id in (("uid_map", owner.st_uid), ("gid_map", owner.st_gid)):
        with open(f"/proc/{child}/{name}", "w") as file:
            file.write(f"{owner_id} {user} 1")
    namespace = os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    os.close(is_done_end)
    os.waitpid(child, 0)
    return namespace


def _lend(tree: int, user: int, *, is_writable: bool) -> bool:
    """Show the files of the folder's owner as the user's. False where the file system cannot."""
    namespace = _namespace_mapping(os.fstat(tree), user)
    flags = _MOUNT_ATTR_IDMAP | (0 if is_writable else _MOUNT_ATTR_RDONLY)
    attributes = (ctypes.c_uint64 * 4)(flags, 0, 0, namespace)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    return bool(_libc.syscall(_SYS_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, attributes, size) == 0)


def _attach(path: str, target: str, kind: str, user: int) -> None:
    """`kind` is "image", "mount" or "workdir". If a mount cannot be lent, its modes decide."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    tree = _checked(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags), f"open {path}")
    is_lent = kind != "image" and _lend(tree, user, is_writable=kind == "workdir")
    if kind == "workdir" and not is_lent:
        sys.exit(
            f"Files in {path} could not be given to its owner, as its file system has no id-mapped mounts. "
            "Run kernelexec as that owner instead of as root."
        )
    os.mkdir(target)
    moved = _libc.syscall(_SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH)
    _checked(moved, f"attach {path}")


def main() -> None:
    job = json.loads(sys.argv[1])
    user = job["user"]
    _checked(_libc.unshare(_CLONE_NEWNS), "reach a folder that is closed to other users")
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_PRIVATE | _MS_REC), None), "make mounts private")
    _checked(_libc.mount(b"tmpfs", STAGE.encode(), b"tmpfs", ctypes.c_ulong(0), b"mode=755"), "mount a tmpfs")
    for number, folder in enumerate(job["folders"]):
        _attach(folder["path"], f"{STAGE}/{number}", folder["kind"], user)
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    for number, folder in enumerate(job["folders"]):
        if not os.access(f"{STAGE}/{number}", os.R_OK | os.X_OK):
            sys.exit(f"The sandbox's user cannot read {folder['path']}. Open it with: chmod -R o+rX")
    os.execv(job["command"][0], job["command"])


if __name__ == "__main__":
    main()
