"""The two unpicklers. The quick one stops at the first failure. The careful one goes on past it.

Entries share objects, so a failure in one may matter to any other. The careful unpickler notes what
each object is made of, and so knows exactly which of them hold something that did not load.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from ...snapshots.journal import FATAL, Journal
from ...snapshots.parts import Part
from .makers import ATOMS, MAKERS, UnsavableError
from .saving import reason_of

_ANCHORS = "kernelexec_anchors"
# Opcodes, by how many values they take from the stack. None is all since the mark.
_MAKING = {
    pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2, pickle.READONLY_BUFFER: 1,
    pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3, pickle.TUPLE: None, pickle.FROZENSET: None,
}  # fmt: skip
_CHANGING = {
    pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2, pickle.APPENDS: None, pickle.SETITEMS: None,
    pickle.ADDITEMS: None,
}  # fmt: skip
_RUNNING_NO_CODE = (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.TUPLE, pickle.APPEND, pickle.READONLY_BUFFER)
_TEXTS = (
    pickle.SHORT_BINUNICODE, pickle.BINUNICODE, pickle.BINUNICODE8, pickle.SHORT_BINBYTES, pickle.BINBYTES,
    pickle.BINBYTES8, pickle.BYTEARRAY8,
)  # fmt: skip
_PlainUnpickler: Any = pickle._Unpickler


class _Source:
    """The entries' pickles, after one that puts the anchors in the memo."""

    def __init__(self, part: Part, anchor_count: int) -> None:
        steps = [b"%b%b\n%d\n%b" % (pickle.GLOBAL, _ANCHORS.encode(), n, pickle.MEMOIZE) for n in range(anchor_count)]
        self._first = io.BytesIO(pickle.PROTO + b"\5" + pickle.POP.join(steps) + pickle.STOP)
        self._mapping = part.mapping
        self._mapping.seek(part.start + part.index["start"])
        self.readline = self._first.readline

    def read(self, size: int) -> bytes:
        return self._first.read(size) or self._mapping.read(size)


class _Finding:
    anchors: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == _ANCHORS:
            return self.anchors[int(name)]
        return getattr(MAKERS, name) if module == MAKERS.__name__ else super().find_class(module, name)  # type: ignore[misc]


class QuickUnpickler(_Finding, pickle.Unpickler):
    def __init__(self, part: Part, anchors: list[Any]) -> None:
        super().__init__(_Source(part, len(anchors)), buffers=map(part.view, part.index["buffers"]))
        self.anchors = anchors
        self.load()


class CarefulUnpickler(_Finding, _PlainUnpickler):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_PlainUnpickler.dispatch)

    def __init__(self, part: Part, anchors: list[Any], journal: Journal) -> None:
        self.anchors = anchors
        self._part = part
        self._journal = journal
        self._step_count = 0
        self._last_pair: tuple[Any, Any] = (self, None)  # The latest tuple of two or its stand-in, and its first.
        self._broken: dict[int, tuple[Any, str]] = {}  # Each object with the reason, by its id.
        self._holders: defaultdict[int, list[Any]] = defaultdict(list)
        self._held: list[Any] = []  # Kept, so that no id is used twice.
        super().__init__(_Source(part, len(anchors)), buffers=map(self._buffer, part.index["buffers"]))
        self.load()

    def failure_in(self, value: Any) -> str | None:
        return self._broken[id(value)][1] if id(value) in self._broken else None

    def _buffer(self, span: Any) -> Any:
        masking = self._part.masking_in(span)
        return self._stand_in(masking) if masking else self._part.view(span)

    def _stand_in(self, reason: str) -> object:
        stand_in = object()
        self._break(stand_in, reason)
        return stand_in

    def _break(self, value: Any, reason: str) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            if id(value) not in self._broken and type(value) not in ATOMS:
                self._broken[id(value)] = (value, reason)
                pending += self._holders.pop(id(value), ())

    def _note_holder(self, holder: Any, parts: list[Any]) -> None:
        """A part may still be unfinished, and break later."""
        for part in parts:
            if type(part) not in ATOMS:
                self._holders[id(part)].append(holder)
                self._held.append(part)

    def _try(self, opcode: bytes, count: int | None) -> tuple[list[Any], str | None]:
        """Carry out an opcode, or else take its values off the stack. Return those, and why it failed."""
        stack = self.stack
        values = stack[-count:] if count else list(stack)
        below, depth = (stack, len(stack) - count) if count else (self.metastack[-1], len(self.metastack[-1]))
        failure = next((self._broken[id(value)][1] for value in values if id(value) in self._broken), None)
        failure = failure or (self.failure_in(below[depth - 1]) if opcode in _CHANGING else None)
        try:
            self._step_count += 1
            if not failure and opcode not in _RUNNING_NO_CODE and not self._journal.begin(str(self._step_count)):
                raise UnsavableError(FATAL)
            if not failure:
                _PlainUnpickler.dispatch[opcode[0]](self)
        except (Exception, SystemExit) as error:
            failure = reason_of(error)
        if failure:
            if self.stack is not below:
                self.pop_mark()
            del below[depth:]
        return values, failure

    def _make(self, opcode: bytes) -> None:
        # Pickle may give an object its state by the call `finish(object, state)`, made just above that object.
        pair, first_of_pair = self._last_pair
        is_finishing = opcode == pickle.REDUCE and self.stack[-1] is pair and _is_at(self.stack, -3, first_of_pair)
        values, failure = self._try(opcode, _MAKING[opcode])
        if failure:
            self.append(self._stand_in(failure))
        if opcode == pickle.TUPLE2:
            self._last_pair = (self.stack[-1], values[0])
        made = self.stack[-2] if is_finishing and self._is_dropped_next() else self.stack[-1]
        if failure:
            self._break(made, failure)
        else:
            self._note_holder(made, values)

    def _is_dropped_next(self) -> bool:
        frame = self._unframer.current_frame
        return not frame or frame.getbuffer()[frame.tell() :][:1] in (pickle.POP, b"")

    def _change(self, opcode: bytes) -> None:
        values, failure = self._try(opcode, _CHANGING[opcode])
        if failure:
            self._break(self.stack[-1], failure)
        else:
            self._note_holder(self.stack[-1], values)

    def _read_text(self, opcode: bytes) -> None:
        _PlainUnpickler.dispatch[opcode[0]](self)
        masking = self._part.masking_in(self.stack[-1]) if self._part.masks else None
        if masking:
            self.stack[-1] = self._stand_in(masking)


def _is_at(stack: list[Any], index: int, value: Any) -> bool:
    return len(stack) >= -index and stack[index] is value


def _route(opcodes: Any, method: Callable[[CarefulUnpickler, bytes], None]) -> None:
    for opcode in opcodes:
        CarefulUnpickler.dispatch[opcode[0]] = lambda self, opcode=opcode: method(self, opcode)  # type: ignore[misc]


_route(_MAKING, CarefulUnpickler._make)
_route(_CHANGING, CarefulUnpickler._change)
_route(_TEXTS, CarefulUnpickler._read_text)
