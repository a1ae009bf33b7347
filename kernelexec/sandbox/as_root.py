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
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_CWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE_TREE, _FROM_DESCRIPTOR, _IDMAP_READ_ONLY, _PRIVATE_RECURSIVE = 1, 4, 0x100001, 0x44000


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"Cannot {what}: {os.strerror(ctypes.get_errno())}")
    return result


def _lend(tree: int, user: int) -> None:
    """Show the files of the folder's owner as the user's. Where the file system cannot, modes decide."""
    owner = os.fstat(tree)
    (ready, ready_end), (done, done_end) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.close(done_end)
        _libc.unshare(_NEW_USER)
        os.close(ready_end)
        os.read(done, 1)
        os._exit(0)
    os.close(ready_end)
    os.read(ready, 1)
    for name, theirs in (("uid_map", owner.st_uid), ("gid_map", owner.st_gid)):
        with open(f"/proc/{child}/{name}", "w") as file:
            file.write(f"{theirs} {user} 1")
    attributes = (ctypes.c_uint64 * 4)(_IDMAP_READ_ONLY, 0, 0, os.open(f"/proc/{child}/ns/user", os.O_RDONLY))
    _libc.syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, attributes, ctypes.c_size_t(32))
    os.close(done_end)
    os.waitpid(child, 0)


def main() -> None:
    user, folders, command = json.loads(sys.argv[1])
    _checked(_libc.unshare(_NEW_MOUNTS), "reach a folder that is closed to other users")
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_PRIVATE_RECURSIVE), None), "make mounts private")
    _checked(_libc.mount(b"tmpfs", STAGE.encode(), b"tmpfs", ctypes.c_ulong(0), b"mode=755"), "mount a tmpfs")
    for number, (folder, lent) in enumerate(folders):
        flags = _CLONE_TREE | _AT_RECURSIVE | os.O_CLOEXEC
        tree = _checked(_libc.syscall(_OPEN_TREE, _AT_CWD, os.fsencode(folder), flags), f"open {folder}")
        if lent:
            _lend(tree, user)
        target = f"{STAGE}/{number}".encode()
        os.mkdir(target)
        _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", _AT_CWD, target, _FROM_DESCRIPTOR), f"attach {folder}")
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    for number, (folder, _) in enumerate(folders):
        if not os.access(f"{STAGE}/{number}", os.R_OK | os.X_OK):
            sys.exit(f"The sandbox's user cannot read {folder}. Open it with: chmod -R o+rX")
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
