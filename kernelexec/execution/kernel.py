"""The host's side of a running kernel."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable
from typing import Any, Protocol

from ..sandbox.runtime import KernelEnds
from . import messages, zmtp
from .ordering import Sequencer

_READ = 1 << 16
_CONFIRMATION = zmtp.encode([b""])


class Sink(Protocol):
    @property
    def is_full(self) -> bool:
        """True while the reader of the output lags, and the cell should be held back."""

    def add_text(self, stream: str, text: str) -> None: ...

    def add_message(self, message: messages.Message) -> None: ...

    def add_cut(self, notice: str) -> None: ...


class Kernel:
    def __init__(self, ends: KernelEnds, token: str, sink: Sink) -> None:
        self.sink = sink
        self.exit_code: int | None = None  # Negative for a signal.
        self.broke_protocol = False
        self.connected = asyncio.Event()
        self.ended = asyncio.Event()
        self._ends = ends
        self._loop = asyncio.get_running_loop()
        self._order = Sequencer(token)
        self._reply: asyncio.Future[dict[str, Any] | None] = self._loop.create_future()
        self._position: asyncio.Future[str] = self._loop.create_future()
        self._awaited = ""
        self._sending: asyncio.Task[None] | None = None
        self._cells_before = self._small_reads = 0
        self._reports = b""
        self._open_streams = {ends.stdout.fileno(), ends.stderr.fileno()}
        shell, iopub = zmtp.Decoder(), zmtp.Decoder()
        self._readers: dict[int, Callable[[bytes], None]] = {
            ends.stdout.fileno(): lambda data: self._order.add_bytes(0, data),
            ends.stderr.fileno(): lambda data: self._order.add_bytes(1, data),
            ends.iopub.fileno(): lambda data: self._on_frames(iopub, data, confirm=True),
            ends.shell.fileno(): lambda data: self._on_frames(shell, data, confirm=False),
            ends.control.fileno(): self._on_report,
        }
        for descriptor in self._readers:
            self._watch(descriptor)
        for channel in (ends.shell, ends.iopub):
            _try_send(channel, zmtp.HANDSHAKE)

    @property
    def has_begun(self) -> bool:
        """Whether the code of the latest request has started to run."""
        return self._order.cells_begun > self._cells_before

    def request(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any]
    ) -> asyncio.Future[dict[str, Any] | None]:
        """The reply, after all the output before it. None if the kernel ends instead."""
        self._reply, self._awaited = self._loop.create_future(), kind.replace("_request", "_reply")
        self._cells_before, self._small_reads = self._order.cells_begun, 0
        if self.ended.is_set():
            self._reply.set_result(None)
        elif rest := _try_send(self._ends.shell, zmtp.encode(messages.request(kind, content, metadata))):
            self._sending = asyncio.create_task(self._send_rest(rest))
        return self._reply

    async def _send_rest(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._loop.sock_sendall(self._ends.shell, data)

    def interrupt(self) -> None:
        _try_send(self._ends.control, b"i")

    def warn_of_kill(self) -> None:
        """A kernel that is asked for its position a second time writes out what it can."""
        _try_send(self._ends.control, b"p")

    def position(self) -> asyncio.Future[str]:
        """The running stack, innermost frame first, as lines of `File "path", line N`."""
        self._position = self._loop.create_future()
        _try_send(self._ends.control, b"p")
        return self._position

    def _watch(self, descriptor: int) -> None:
        if descriptor in self._readers:
            self._loop.add_reader(descriptor, self._on_readable, descriptor)

    def _on_readable(self, descriptor: int) -> None:
        if descriptor != self._ends.control.fileno() and self.sink.is_full:
            return self._pause(descriptor, 0.005)
        size = self._read(descriptor)
        self._release()
        # Waking for each line of a chatty cell would cost both sides more than the lines do.
        self._small_reads += 0 < size < _READ // 8
        if self._small_reads > 64 and size < _READ // 8 and descriptor in self._open_streams:
            self._pause(descriptor, 0.001)

    def _pause(self, descriptor: int, seconds: float) -> None:
        self._loop.remove_reader(descriptor)
        self._loop.call_later(seconds, self._watch, descriptor)

    def _read(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, _READ)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if data:
            self._readers[descriptor](data)
        else:
            self._forget(descriptor)
            if descriptor == self._ends.control.fileno():
                self._on_exit(-signal.SIGKILL)
            elif self.exit_code is not None and not self._open_streams:
                self._loop.call_soon(self.close)
        return len(data)

    def _forget(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        self._readers.pop(descriptor, None)
        self._open_streams.discard(descriptor)

    def _on_frames(self, decoder: zmtp.Decoder, data: bytes, *, confirm: bool) -> None:
        try:
            for frames in decoder.feed(data):
                if message := frames and messages.parse(frames):
                    self._order.add_message(message.mark, message.size, message)
                else:
                    self.sink.add_cut("A display was left out for its size. Save it to a file instead.")
                if confirm:
                    _try_send(self._ends.iopub, _CONFIRMATION)
        except zmtp.ProtocolError:
            self._on_nonsense()
        if decoder.peer_is_ready and not confirm:
            self.connected.set()

    def _on_report(self, data: bytes) -> None:
        *lines, self._reports = (self._reports[-_READ:] + data).split(b"\n")
        try:
            for report in map(json.loads, lines):
                if "exit" in report:
                    self._on_exit(int(report["exit"]))
                elif not self._position.done():
                    self._position.set_result(str(report["position"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            self._on_nonsense()

    def _on_nonsense(self) -> None:
        self.broke_protocol = True
        for channel in (self._ends.shell, self._ends.iopub):
            self._forget(channel.fileno())
        self._on_exit(-signal.SIGKILL)  # Which is what the supervisor does once the host hangs up.

    def _on_exit(self, code: int) -> None:
        if self.exit_code is None:
            self.exit_code = code
            # The streams end with the kernel, unless a child of it still has them.
            self._loop.call_later(0.08 if self._open_streams else 0, self.close)

    def _release(self, *, everything: bool = False) -> None:
        for kind, item in self._order.release(everything=everything):
            if kind != "message":
                self.sink.add_text(kind, item)
            elif item.kind != self._awaited:
                self.sink.add_message(item)
            elif not self._reply.done():
                self._order.end_text()
                self._reply.set_result(item.content)

    def close(self) -> None:
        """Take in what has been written so far, and hang up."""
        if self.ended.is_set():
            return
        self.ended.set()
        self.connected.set()
        for descriptor in list(self._readers):
            for _ in range(16):
                if descriptor not in self._readers or not self._read(descriptor):
                    break
            self._forget(descriptor)
        self._order.end_text()
        self._release(everything=True)
        if self._sending and self._sending.cancel():
            self._loop.remove_writer(self._ends.shell.fileno())
        for end in vars(self._ends).values():
            end.close()
        if not self._reply.done():
            self._reply.set_result(None)


def _try_send(channel: socket.socket, data: bytes) -> bytes:
    """Return what there was no room for. A kernel that has gone is noticed by reading."""
    try:
        return data[channel.send(data, socket.MSG_NOSIGNAL) :]
    except BlockingIOError:
        return data
    except OSError:
        return b""
