"""The host's side of a running kernel."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.execution import messages, zmtp
from kernelexec.execution.ordering import STDERR, STDOUT, Sequencer
from kernelexec.execution.transcript import Transcript
from kernelexec.sandbox.descriptors import try_send
from kernelexec.sandbox.protocol import KILLED, KernelEnds

Reply = asyncio.Future[dict[str, Any] | None]  # None if the kernel ended instead.
_log = logging.getLogger(__name__)
_CONFIRMATION = zmtp.encode([b""])
_READ_SIZE = 64 * KIB
_LAST_READS = 16  # Of each connection, as the kernel is closed. A child could go on writing for ever.
# After so many small reads, the host lets a chatty cell's lines gather. Waking for each would cost more.
_SMALL_READ, _MOST_SMALL_READS, _GATHER_SECONDS = 8 * KIB, 64, 0.001
_BACKPRESSURE_SECONDS = 0.005
_ORPHANED_STREAM_SECONDS = 0.08  # For a stream that a child of the kernel still has.
_ASK_SECONDS = 10


class Kernel:
    def __init__(self, ends: KernelEnds, token: str, sink: Transcript) -> None:
        self.sink = sink
        self.exit_code: int | None = None  # Negative for a signal.
        self.broke_protocol = False
        self.has_state = False  # It has been sent a cell.
        self.connected = asyncio.Event()  # Also set once it has ended.
        self.process = ends.process
        self._ends = ends
        self._loop = asyncio.get_running_loop()
        self.is_closed = False
        self._order = Sequencer(token)
        self._reply: Reply = self._loop.create_future()
        self._reply_kind = ""
        self._sending: asyncio.Task[None] | None = None
        self._cells_begun_before = 0
        self._small_reads = 0
        self._shell_decoder = zmtp.Decoder()
        self._iopub_decoder = zmtp.Decoder()
        self._open_streams = {ends.stdout.fileno(), ends.stderr.fileno()}
        self._readers: dict[int, Callable[[bytes], None]] = {
            ends.stdout.fileno(): lambda data: self._order.add_bytes(STDOUT, data),
            ends.stderr.fileno(): lambda data: self._order.add_bytes(STDERR, data),
            ends.iopub.fileno(): self._on_iopub,
            ends.shell.fileno(): self._on_shell,
        }
        for descriptor in self._readers:
            self._watch(descriptor)
        self.process.watch(self._on_exit, self._on_malformed_data)
        for channel in (ends.shell, ends.iopub):
            try_send(channel, zmtp.HANDSHAKE)

    @property
    def has_begun(self) -> bool:
        """Whether the code of the latest request has started to run."""
        return self._order.cells_begun > self._cells_begun_before

    def request(
        self, kind: str, content: dict[str, Any] | None = None, metadata: dict[str, Any] | None = None
    ) -> Reply:
        """The reply comes after all the output before it."""
        self._reply = self._loop.create_future()
        self._reply_kind = kind.replace("_request", "_reply")
        self._cells_begun_before = self._order.cells_begun
        self._small_reads = 0
        if self.is_closed:
            self._reply.set_result(None)
            return self._reply
        frames = messages.request(kind, content or {}, metadata or {})
        unsent = try_send(self._ends.shell, zmtp.encode(frames))
        if unsent:
            self._sending = asyncio.create_task(self._send_rest(unsent))
        return self._reply

    def execute(self, code: str, metadata: dict[str, Any]) -> Reply:
        self.has_state = True
        return self.request("execute_request", {"code": code}, metadata)

    async def ask(self, kind: str, content: dict[str, Any] | None = None) -> dict[str, Any]:
        """For a request that should be quick. The answer is empty if none comes."""
        reply = self.request(kind, content)
        await asyncio.wait([reply], timeout=_ASK_SECONDS)
        answer = reply.result() if reply.done() else None
        if answer is None:
            _log.debug("A kernel gave no answer to a %s", kind)
        return answer or {}

    async def _send_rest(self, data: bytes) -> None:
        with ignoring(OSError, _log, "sending a request to a kernel"):
            await self._loop.sock_sendall(self._ends.shell, data)

    def _watch(self, descriptor: int) -> None:
        if descriptor in self._readers:
            self._loop.add_reader(descriptor, self._on_readable, descriptor)

    def _pause(self, descriptor: int, seconds: float) -> None:
        self._loop.remove_reader(descriptor)
        self._loop.call_later(seconds, self._watch, descriptor)

    def _forget(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        self._readers.pop(descriptor, None)
        self._open_streams.discard(descriptor)

    def _on_readable(self, descriptor: int) -> None:
        if self.sink.is_full:
            self._pause(descriptor, _BACKPRESSURE_SECONDS)
            return
        size = self._read(descriptor)
        self._release()
        if 0 < size < _SMALL_READ:
            self._small_reads += 1
            if self._small_reads > _MOST_SMALL_READS and descriptor in self._open_streams:
                self._pause(descriptor, _GATHER_SECONDS)

    def _read(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, _READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError as error:
            _log.debug("A kernel's connection ended with %s", error_name(error))
            data = b""
        if data:
            self._readers[descriptor](data)
        else:
            self._on_hang_up(descriptor)
        return len(data)

    def _on_hang_up(self, descriptor: int) -> None:
        self._forget(descriptor)
        if self.exit_code is not None and not self._open_streams:
            self._loop.call_soon(self.close)

    def _on_shell(self, data: bytes) -> None:
        self._take_messages(self._shell_decoder, data)
        if self._shell_decoder.peer_is_ready:
            self.connected.set()

    def _on_iopub(self, data: bytes) -> None:
        for _ in range(self._take_messages(self._iopub_decoder, data)):
            try_send(self._ends.iopub, _CONFIRMATION)

    def _take_messages(self, decoder: zmtp.Decoder, data: bytes) -> int:
        """Return how many were completed."""
        count = 0
        try:
            for frames in decoder.feed(data):
                count += 1
                message = messages.parse(frames, self.sink.room_for_a_message) if frames else None
                if message:
                    self._order.add_message(message.mark, message.size, message)
                else:
                    self.sink.add_cut("A display was left out for its size. Save it to a file instead.")
        except zmtp.ProtocolError:
            self._on_malformed_data()
        return count

    def _on_malformed_data(self) -> None:
        _log.info("A kernel sent malformed data, and is dropped")
        self.broke_protocol = True
        for channel in (self._ends.shell, self._ends.iopub):
            self._forget(channel.fileno())
        self._on_exit(KILLED)  # As it is, once this is closed.

    def _on_exit(self, code: int) -> None:
        if self.exit_code is None:
            self.exit_code = code
            self._loop.call_later(_ORPHANED_STREAM_SECONDS if self._open_streams else 0, self.close)

    def _release(self, *, everything: bool = False) -> None:
        for kind, item in self._order.release(everything=everything):
            if kind != "message":
                self.sink.add_text(kind, item)
            elif item.kind != self._reply_kind:
                self.sink.add_message(item)
            elif not self._reply.done():
                self._order.end_text()
                self._reply.set_result(item.content)

    def close(self) -> None:
        """Take in what has been written so far, and hang up."""
        if self.is_closed:
            return
        self.is_closed = True
        self.connected.set()
        for descriptor in list(self._readers):
            for _ in range(_LAST_READS):
                if descriptor not in self._readers or not self._read(descriptor):
                    break
            self._forget(descriptor)
        self._order.add_unsent(*self.process.unsent_output())
        self._order.end_text()
        self._release(everything=True)
        if self._sending and self._sending.cancel():
            self._loop.remove_writer(self._ends.shell.fileno())
        self._ends.close()
        if not self._reply.done():
            self._reply.set_result(None)
