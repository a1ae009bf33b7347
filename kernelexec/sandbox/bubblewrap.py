"""The bubblewrap runtime: an outer sandbox with the launcher and templates, and an inner one for each use."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import Settings
from ..errors import SandboxError
from ..images.program import ENVIRONMENT, GUEST_TARGET, Program, guest_command
from ..images.store import Image
from ..threads import in_thread
from . import as_root, walls
from .cgroups import Cgroup, CgroupTree, scope_command
from .descriptors import file_of, has_hung_up, own, readable, receive, send, socket_pair
from .diagnosis import blocked_because
from .runtime import KernelEnds, Limits, Template
from .watchdog import Watchdog
from .workspace import Workspace

# Who a root host's sandboxes run as. Neither Debian nor systemd gives this id to anyone.
_UNPRIVILEGED = 60999
_turns = itertools.count()


class BlockedError(SandboxError):
    """This machine does not let bubblewrap make its namespaces."""


def _failure(output: str, cache: Path) -> SandboxError:
    if "bwrap:" in output and any(word in output for word in ("namespace", "uid map", "proc", "loopback")):
        cause = blocked_because(cache) or "user namespaces are not allowed here. Run `kernelexec doctor`."
        return BlockedError(f"Cannot create a sandbox: {cause}\n({output.strip()})")
    return SandboxError(f"Cannot create a sandbox: {output.strip() or 'its process was killed'}")


def run_program(program: Program, cache: Path) -> tuple[int, str]:
    done = subprocess.run(
        [*walls.bwrap(program.root), *walls.one_off(program)],
        env={**ENVIRONMENT, **program.env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode and done.stdout.startswith("bwrap:"):
        raise _failure(done.stdout, cache)
    return done.returncode, done.stdout


class Bubblewrap:
    forks = True

    def __init__(self, image: Image, settings: Settings) -> None:
        self._image, self._settings = image, settings
        self.mounts = settings.mounts
        self.user = _UNPRIVILEGED if os.geteuid() == 0 else None
        self._templates: dict[Template, socket.socket] = {}
        self._cgroups: CgroupTree | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket_pair()
        command, options = self._command()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                cwd="/",
                start_new_session=True,
                **options,
            )

    @classmethod
    async def start(cls, image: Image, settings: Settings) -> Bubblewrap:
        try:
            self = await in_thread(cls, image, settings)
        except OSError as error:
            need = f" Root must be able to become the user id {_UNPRIVILEGED}." if os.geteuid() == 0 else ""
            raise SandboxError(f"Cannot create a sandbox: bwrap did not start ({error}).{need}") from None
        try:
            await receive(self.control)
        except OSError:
            await in_thread(self._process.wait)
            failure = self.explain()
            await self.close()
            raise failure from None
        if settings.cgroups:
            with contextlib.suppress(OSError):
                self._cgroups = CgroupTree(self._process.pid, Limits.of(settings))
        return self

    def _command(self) -> tuple[list[str], dict[str, Any]]:
        folder, mounts = self._image.folder, self.mounts
        scope = scope_command() if self._settings.cgroups else ()
        # Only systemd-run needs these two. The launcher passes no variable on.
        env = {
            name: os.environ[name]
            for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
            if scope and name in os.environ
        }
        closed = any(not path.stat().st_mode & 0o001 for path in folder.resolve().parents)
        staged = self.user is not None and (closed or mounts or scope)
        seen = Path(as_root.STAGE, "0") if staged else folder
        shown: Mapping[str, Path] = {
            "/usr": seen / "root/usr",
            "/etc": seen / "root/etc",
            "/var/packages": seen / "packages",
            GUEST_TARGET: seen / self._image.guest.name,
            **{at: Path(as_root.STAGE, str(n)) if staged else mounts[at] for n, at in enumerate(mounts, 1)},
        }
        bwrap = [word.replace(str(folder), str(seen)) for word in walls.bwrap(self._image.root)]
        command = [*bwrap, *walls.outer(shown), *guest_command("launcher", "-S")]
        if staged:
            folders = [(str(folder), False), *((str(source), True) for source in mounts.values())]
            job = json.dumps([self.user, folders, command])
            return [*scope, sys.executable, "-IS", as_root.__file__, job], {"env": env}
        identity = {"user": self.user, "group": self.user, "extra_groups": []} if self.user else {}
        return [*scope, *command], {"env": env, **identity}

    def explain(self) -> SandboxError:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")
        return _failure(text, self._settings.cache_dir)

    @property
    def alive(self) -> bool:
        return not has_hung_up(self.control)

    @property
    def enforcement(self) -> str:
        return (
            self._cgroups.description
            if self._cgroups
            else "rlimits, CPU affinity, seccomp and a memory watchdog"
        )

    def is_warm(self, template: Template) -> bool:
        # A template says one thing, that it is ready, and that is left unread.
        with contextlib.suppress(KeyError, OSError):
            return bool(self._templates[template].recv(1, socket.MSG_PEEK))
        return False

    async def template(self, template: Template) -> socket.socket:
        """The socket of a template, which takes requests even while it is starting."""
        if (channel := self._templates.get(template)) and not has_hung_up(channel):
            return channel
        if channel:
            channel.close()
        channel, theirs = socket_pair()
        self._templates[template] = channel
        command = [*guest_command("template"), template.language, *template.libraries]
        with theirs:
            request = {"do": "template", "command": command, "env": walls.environment(self._settings.cpus)}
            await send(self.control, request, [theirs.fileno()])
        return channel

    async def ask(self, request: dict[str, Any], descriptor: int) -> list[int]:
        reply, theirs = socket_pair()
        with reply:
            with theirs:
                await send(self.control, request, [theirs.fileno(), descriptor])
            return await receive(reply)

    async def create(self, limits: Limits, packages: Path | None) -> BubblewrapSandbox:
        sandbox = BubblewrapSandbox(self, limits, self._cgroups.create(limits) if self._cgroups else None)
        try:
            await sandbox.start(packages)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        for channel in (self.control, *self._templates.values()):
            channel.close()
        await in_thread(self._process.wait)
        if self._cgroups:
            await in_thread(self._cgroups.remove)
        self._log.close()


class BubblewrapSandbox:
    files: Workspace

    def __init__(self, runtime: Bubblewrap, limits: Limits, cgroup: Cgroup | None) -> None:
        self._runtime, self._limits, self._cgroup = runtime, limits, cgroup
        self._lifeline, self._init_end = socket_pair(socket.SOCK_STREAM)
        self._init: io.FileIO | None = None
        self._listeners: dict[int, socket.socket] = {}
        self._watchdog: Watchdog | None = None
        self._watching: asyncio.Task[None] | None = None
        cpus = sorted(os.sched_getaffinity(0))
        first = next(_turns) * limits.cpus
        self._affinity = [cpus[(first + n) % len(cpus)] for n in range(min(limits.cpus, len(cpus)))]

    async def start(self, packages: Path | None) -> None:
        request = {
            "do": "sandbox",
            "arguments": walls.inner(self._runtime.mounts, packages),
            "scratch": walls.scratch_options(self._limits),
            "run": walls.RUN_OPTIONS,
            "has_cgroup": self._cgroup is not None,
        }
        with self._init_end:
            scratch, *init = await self._runtime.ask(request, self._init_end.fileno())
        self.files = Workspace(scratch, self._runtime.user)
        self._init = file_of(init[0]) if init else None
        # bwrap reports the pid before the root is built, so only pid 1's own answer means ready.
        answer = await asyncio.get_running_loop().sock_recv(self._lifeline, 4096)
        if answer != b"\n":
            await asyncio.sleep(0.05)  # bwrap writes its reason in pieces.
            with contextlib.suppress(OSError):
                answer += self._lifeline.recv(4096)
            raise _failure(answer.decode(errors="replace"), Path())

    @property
    def alive(self) -> bool:
        return not has_hung_up(self._lifeline)

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds:
        assert self._init
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            control, control_end = socket_pair()
            ours.enter_context(control)
            passed = [theirs.enter_context(control_end).fileno()]
            streams = []
            for _ in ("stdout", "stderr"):
                read, write = os.pipe()
                os.set_blocking(read, False)
                streams.append(ours.enter_context(file_of(read)))
                passed.append(theirs.enter_context(file_of(write)).fileno())
                if (user := self._runtime.user) is not None:
                    os.fchown(write, user, user)  # Or /dev/stderr could not be opened.
            entrances = self._cgroup.open_entrances() if self._cgroup else []
            passed += [self._init.fileno(), *(theirs.enter_context(file_of(n)).fileno() for n in entrances)]
            await send(control, request | {"affinity": self._affinity, "count_processes": not entrances})
            try:
                await send(await self._runtime.template(template), {}, passed)
                theirs.close()
                shell, iopub = (own(socket.socket(fileno=number)) for number in await receive(control))
            except OSError:
                raise self._runtime.explain() from None
            ours.pop_all()
        return KernelEnds(control, shell, iopub, *streams)

    async def listen(self, port: int) -> None:
        assert self._init
        (listener,) = await self._runtime.ask({"do": "listen", "port": port}, self._init.fileno())
        self._listeners[port] = own(socket.socket(fileno=listener))

    async def accept(self, port: int) -> socket.socket:
        connection, _ = await asyncio.get_running_loop().sock_accept(self._listeners[port])
        return own(connection)

    def claim(self) -> None:
        if self._init and not self._cgroup:
            self._watchdog = Watchdog(self._init.fileno(), self._limits.memory)
            self._watching = asyncio.create_task(self._watchdog.watch())

    async def limits_hit(self) -> Counter[str]:
        if self._cgroup:
            return self._cgroup.limits_hit()
        return Counter(memory=self._watchdog.kills if self._watchdog else 0)

    async def stop_processes(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.send(b"\n")
            await asyncio.get_running_loop().sock_recv(self._lifeline, 4096)

    async def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for end in (self._lifeline, *self._listeners.values()):
            end.close()
        if self._init:
            with self._init:
                await readable(self._init)
        if hasattr(self, "files"):
            await in_thread(self.files.close)  # This frees the tmpfs, which may take a while.
        if self._cgroup:
            await self._cgroup.remove()
