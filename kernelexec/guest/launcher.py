"""Pid 1 of the outer sandbox. It starts templates and makes sandboxes, until the host goes."""

import os
import signal
import socket
from typing import Any

from . import bundle, heap, home, linux, sandbox_init, seccomp, wire

# What a template needs to fork into a sandbox. They hold only in the launcher's own user namespace.
_TEMPLATE_CAPABILITIES = (linux.CAP_SYS_ADMIN, linux.CAP_SYS_CHROOT)


def _start_template(request: dict[str, Any], reply: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.keep_across_exec(_TEMPLATE_CAPABILITIES)
    os.dup2(reply.fileno(), 0)
    os.execve(request["command"][0], request["command"], request["env"])


def _listen(request: dict[str, Any], reply: socket.socket, pidfd: int) -> None:
    linux.setns(pidfd, linux.NEW_NET)
    with wire.listen_on_loopback(request["port"]) as listener:
        wire.send(reply, {}, [listener.fileno()])


_ACTIONS: dict[str, Any] = {"template": _start_template, "sandbox": sandbox_init.run, "listen": _listen}


def _take_own_namespaces() -> None:
    """bwrap leaves no capability. Namespaces made from here give them back, but not over what bwrap has mounted."""
    linux.enter_new_user_namespace(os.open("/proc/self", os.O_PATH), also=linux.NEW_MOUNTS | linux.NEW_PID)
    launcher = os.fork()
    if launcher:
        os.close(0)  # The host learns of the launcher's end as that socket closes.
        os.waitpid(launcher, 0)
        os._exit(0)
    linux.mount_proc("/proc")
    sandbox_init.prepare()


def _serve(control: socket.socket) -> None:
    """Give each request a process of its own. Its first descriptor is the socket to answer on."""
    pid_namespace = linux.PidNamespace()
    is_prepared = False
    while True:
        request, descriptors = wire.receive(control)
        if request is None:
            return
        try:
            is_child = (pid_namespace.fork_into_new() if request["do"] == "sandbox" else os.fork()) == 0
        except OSError as error:
            wire.report(descriptors[0], error)
            is_child = False
        if is_child:
            control.close()
            pid_namespace.close()
            with wire.answering(descriptors[0]) as reply:
                _ACTIONS[request["do"]](request, reply, *descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
        if request["do"] == "template" and not is_prepared:  # While that starts, so that no call waits for this.
            heap.prepare_for_forks()
            is_prepared = True


def main() -> None:
    bundle.stop()
    # Whatever the host ignored or blocked would otherwise be so in every cell.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o022)
    _take_own_namespaces()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps every orphan.
    home.create("/home/user")
    seccomp.compile_ahead()
    control = socket.socket(fileno=0)
    with open("/proc/self/status", "rb") as status:
        wire.send(control, {}, [status.fileno()])
    _serve(control)
