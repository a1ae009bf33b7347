"""A sandbox that has been handed to one call or session. call.py and session.py put its steps together."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from kernelexec.backends.local import templates
from kernelexec.backends.local.kernels import Kernels, slot_of
from kernelexec.backends.local.part_port import PartPort
from kernelexec.backends.local.services import HostServices
from kernelexec.backends.local.shelves import Sets
from kernelexec.backends.local.spares import Spare, SparePool
from kernelexec.backends.protocol import Uploads
from kernelexec.common import headroom
from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name, span
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import ClosedError, SandboxError
from kernelexec.execution import attachments
from kernelexec.execution.cell import Cell, Run, drive
from kernelexec.execution.outcome import measured_inside, not_started
from kernelexec.execution.report import build_result
from kernelexec.execution.source import Source
from kernelexec.execution.toolbox import Toolbox
from kernelexec.result import Chunk, Listener, Result
from kernelexec.sandbox.protocol import KernelEnds

_log = logging.getLogger(__name__)
_SMALL_CHANGE_BYTES = 256 * KIB
# Tearing a sandbox down takes every CPU, so the result gets this long to reach its caller first.
_TEARDOWN_DELAY_SECONDS = 0.001


class NeverRanError(SandboxError):
    """The sandbox failed before the cell began, so the cell can safely be sent to another."""


def _within_room(run: Run, room: int, wanted_bytes: int) -> Settings:
    """Attachments are copies, which the host must have room for."""
    if room >= wanted_bytes:
        return run.cell.settings
    run.transcript.add_notice("The host is short of memory, so max_attachment_bytes is lower for this cell.")
    return run.cell.settings.model_copy(update={"max_attachment_bytes": room})


class ClaimedSandbox:
    def __init__(self, spare: Spare, pool: SparePool, settings: Settings, toolbox: Toolbox | None) -> None:
        self.id = spare.sandbox.id
        self.image_id = pool.factory.image.id
        self.kernels = Kernels(spare, pool, settings)
        self.workspace = pool.factory.workspace_of(spare.sandbox, settings)
        self.shelf = pool.factory.shelf_of(spare.sandbox)
        self.shelves = pool.factory.shelves
        self.lock = asyncio.Lock()  # Held by whatever uses a session's kernels.
        self.files_lock = asyncio.Lock()  # Taken after that one, if both are. A running cell does not hold it.
        self.on_close = contextlib.ExitStack()
        self.part_port = PartPort(spare.sandbox)
        self._sandbox = spare.sandbox
        self._pool = pool
        self._settings = settings
        self._factory = pool.factory
        self.services = HostServices(settings, toolbox)
        self._stop_request: asyncio.Future[None] | None = None
        self.cell_count = 0
        self._limits_hit: Counter[str] = Counter()
        self._is_closed = False
        self._growers = 0  # Its cell and commands.
        self._times_stopped = 0  # By the budget.
        self.budget = pool.factory.budget
        self._account = self.budget.account_of(spare.sandbox)
        self._account.is_claimed = True
        self._account.stop_growth = self._stop_growth
        pool.users += 1

    async def prepare_for_cell(self, settings: Settings) -> None:
        await self.budget.prepare_for_cell(self.budget.room_to_grow(settings.memory, self._account.used))

    def take_growth_as_settled(self) -> None:
        """It was the host that put something in."""
        self._account.set_busy(False)
        self._account.set_busy(self._growers > 0)

    async def _stop_growth(self) -> None:
        self._times_stopped += 1
        await self.kill_processes()

    @contextlib.contextmanager
    def growing(self, stop: Callable[[], Awaitable[None]] | None = None) -> Iterator[None]:
        """The budget watches it closely meanwhile. If it must be stopped, `stop` takes the place of a kill."""
        self._growers += 1
        self._account.set_busy(True)
        if stop:
            self._account.stop_growth = stop
        try:
            yield
        finally:
            self._growers -= 1
            self._account.set_busy(self._growers > 0)
            if stop:
                self._account.stop_growth = self._stop_growth

    async def set_up(self, files: Uploads) -> None:
        self._sandbox.claim()
        try:
            await self.services.start(self._sandbox, lambda notice: self.kernels.transcript.add_notice(notice))
        except OSError as error:
            raise NeverRanError(f"Cannot create a sandbox: {error}") from None
        if files:
            async with self.files_lock:
                await in_thread(self.workspace.upload, files)
            self.take_growth_as_settled()

    @property
    def is_alive(self) -> bool:
        return self._sandbox.is_alive

    @property
    def is_running_cell(self) -> bool:
        return self._stop_request is not None

    def check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("The session is closed.")

    def check_language(self, language: str) -> None:
        self._factory.check_language(language)

    async def execute(
        self, source: Source, settings: Settings, listener: Listener | None, *, in_session: bool, is_last: bool
    ) -> Run:
        """Return once the cell has ended, or has been interrupted and has had its grace."""
        self._stop_request = asyncio.get_running_loop().create_future()
        slot = slot_of(settings.language, source.extras.context)
        try:
            try:
                kernel = await self.kernels.get(slot, source.code)
            except SandboxError:
                limits = await self._limits_in_the_way() if in_session else None
                if not limits:
                    raise
                cell = Cell(source, self.cell_count, settings, in_session, is_last, {}, "")
                self.kernels.transcript.begin(cell.number, listener)
                return Run(cell, self.kernels.transcript, outcome=not_started(settings.language, limits))
            if not kernel.has_state and self.workspace.may_have_files:
                kernel = await self.kernels.replace_if_shadowed(slot)
            if source.stdin and len(source.stdin) < _SMALL_CHANGE_BYTES and self.workspace.files.are_few():
                self.workspace.put_stdin(source.stdin)
            elif source.stdin:
                await in_thread(self.workspace.put_stdin, source.stdin)
            self.cell_count += 1
            setup = {} if kernel.has_state else self.services.kernel_setup | {"folder": source.extras.folder}
            cell = Cell(source, self.cell_count, settings, in_session, is_last, setup, self.workspace.cell_file_tag)
            await self.workspace.before_cell(cell.file_name)
            self.kernels.transcript.begin(cell.number, listener, tells_values=source.extras.imitates_e2b)
            with span("cell", sandbox=self.id, cell=cell.number, language=settings.language) as attributes:
                if self.services.tools:
                    self.services.tools.join_trace()
                with self.growing():
                    run = await drive(
                        cell, kernel, self.kernels.transcript, self._stop_request, self._sandbox.cpu_waits
                    )
                attributes.update(status=run.outcome.status.value, exit_code=run.outcome.exit_code)
        finally:
            self._stop_request = None
            self.workspace.after_cell()
        self.check_open()
        return run

    async def _limits_in_the_way(self) -> frozenset[str]:
        limits = frozenset(await self.new_limits_hit())
        for kernel in self.kernels.started().values():
            limits |= measured_inside((await kernel.ask("limits_request")).get("limits", []))
        return limits

    async def start_command(self) -> KernelEnds:
        await self.budget.prepare_for_cell(0)
        template = self._pool.ready_template(templates.light(self._settings.language), self._settings)
        async with self.files_lock:  # Which a snapshot holds too.
            self.check_open()
        return await self._factory.start_command(self._sandbox, template, self._settings)

    async def open_packages(self, settings: Settings) -> Sets:
        return await self._factory.install_packages(settings)

    def interrupt(self) -> None:
        if self._stop_request and not self._stop_request.done():
            self._stop_request.set_result(None)

    def can_have_had_effect(self, run: Run) -> bool:
        """A cell could hide that it had begun, so the word of its kernel is not enough."""
        # In a container, that word also passes through pid 1, and may have died with it.
        is_word_reliable = self._factory.runtime.forks and not self.services.reach_outside
        return run.has_begun or not run.transcript.is_empty or not is_word_reliable

    async def new_limits_hit(self) -> Counter[str]:
        """Those that have been met since this was last asked."""
        before = self._limits_hit
        self._limits_hit = await self._sandbox.limits_hit() + Counter(total_memory=self._times_stopped)
        return self._limits_hit - before

    def keep_for_next_cell(self, limits: Counter[str]) -> None:
        self._limits_hit -= limits

    async def collect(self, run: Run) -> Result:
        """Gather what the cell left into its result. Later output belongs to the next cell."""
        self.kernels.new_transcript()
        if self.services.tools:
            self.services.tools.hand_over(run)
        run.limits_hit = await self.new_limits_hit()
        with span("collect", sandbox=self.id, cell=run.cell.number):
            result, closing_chunks = await self._build_result(run)
        for chunk in closing_chunks:
            run.transcript.tell(chunk)
        result.environment = self._factory.environment(self.shelf)
        self._log_cell(run, result)
        return result

    async def _build_result(self, run: Run) -> tuple[Result, list[Chunk]]:
        if run.cell.source.extras.attaches:
            async with self.files_lock:
                return await self._build_result_with_files(run)
        if run.transcript.is_small:
            return build_result(run, attachments.collect_nothing)
        return await in_thread(build_result, run, attachments.collect_nothing)

    async def _build_result_with_files(self, run: Run) -> tuple[Result, list[Chunk]]:
        try:
            changed = await self.workspace.changes_since_last_cell()
        except OSError as error:
            _log.info("Sandbox %s gave %s when its files were listed", self.id, error_name(error))
            run.transcript.add_cut("The sandbox has gone, so the cell's files could not be collected.")
            changed = {}
        size = sum(stamp.size for stamp in changed.values())
        wanted_bytes = min(size, run.cell.settings.max_attachment_bytes)
        async with headroom.copying_out(wanted_bytes) as room:
            settings = _within_room(run, room, wanted_bytes)
            files = self.workspace.files
            collect = functools.partial(attachments.collect, files, changed, self.workspace.known_names, settings)
            # A thread keeps a large result from delaying other cells' deadlines, and would only delay a small one.
            has_few_files = not changed or (files.are_few() and size < _SMALL_CHANGE_BYTES)
            if has_few_files and run.transcript.is_small:
                return build_result(run, collect)
            return await in_thread(build_result, run, collect)

    def _log_cell(self, run: Run, result: Result) -> None:
        cell = f"Sandbox {self.id} cell {run.cell.number}"
        for limit in sorted(run.limits_reached):
            _log.info("%s reached its limit on %s", cell, limit)
        for fault in run.faults:
            _log.debug("%s: the kernel reported %r", cell, fault)
        _log.info(
            "%s: language=%s status=%s exit_code=%d duration_ms=%.1f attachments=%d truncated=%s state_lost=%s",
            cell,
            result.language,
            result.status,
            result.exit_code,
            result.duration_ms,
            len(result.attachments),
            result.truncated,
            result.state_lost,
        )

    async def kill_processes(self) -> None:
        """The files stay, and new kernels can be started."""
        await self._sandbox.kill_processes()

    async def shut_down(self) -> None:
        """Kill the processes for good. The files can be read until `close`."""
        await self._sandbox.shut_down()
        self.kernels.forget_all()

    async def close(self) -> None:
        """The teardown goes on in the background."""
        if self._is_closed:
            return
        self._is_closed = self._account.is_closing = True
        try:
            if self.is_running_cell:
                await self.shut_down()
        finally:
            self._pool.cleanup.start(self._tear_down())
            self._pool.users -= 1
            self.on_close.close()

    async def _tear_down(self) -> None:
        await asyncio.sleep(_TEARDOWN_DELAY_SECONDS)
        await self.shut_down()
        await self.services.close()
        await self.part_port.close()
        async with self.lock, self.files_lock:  # Files may still be on their way in or out.
            await self._factory.close_sandbox(self._sandbox)
        self.workspace.after_cell()  # A kernel may have written its file just as it was killed.
