"""The pickler: for each type it chooses one of this folder's reducers, or leaves it to pickle."""

import enum
import functools
import pickle
import sqlite3
import sys
import types
from collections.abc import Callable
from typing import Any

from ...snapshots.parts import PartWriter, Span
from .. import tools
from . import arrays, cursors, definitions, instances, leftovers, libraries, namespaces, polars_frames, resources
from .databases import Databases
from .definitions import imported, is_written_in_python
from .makers import Reduction, UnsavableError, maker

_GUEST_PACKAGE = __name__.partition(".")[0]
# What every import shares. settings.py restores their content.
_SHARED_OBJECTS = (
    ("os", "environ"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("matplotlib", "rcParams"),
    ("pandas", "options"), ("mpmath", "mp"),
)  # fmt: skip
# These modules compare their own objects by identity.
_MODULES_OF_SENTINELS = ("dataclasses", "typing", "inspect", "functools")
_PICKLED_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")


class _Plain:
    pass


@maker
def tool(name: str) -> Any:
    if name not in tools.STUBS:
        raise UnsavableError(f"this session has not been given the tool {name}")
    return tools.STUBS[name]


class StatePickler(pickle.Pickler):
    def __init__(self, file: Any, modules: list[types.ModuleType], frames: dict[int, Span | str]) -> None:
        """`modules` are the user's own, and `frames` what polars_frames.py has written."""
        self.buffers: list[pickle.PickleBuffer | Span] = []  # In the order in which loading will ask for them.
        self.databases = Databases()
        super().__init__(file, protocol=5, buffer_callback=self._keep_out_of_band)
        self.memo = {id(anchor): (number, anchor) for number, anchor in enumerate(namespaces.anchors(modules))}
        self._own_names = {module.__name__ for module in modules}
        self._known_namespaces = {id(vars(module)) for module in modules}
        self._frames = frames
        self._soups = libraries.Soups()
        self._xml_trees = libraries.XmlTrees()
        self._written_buffers: dict[pickle.PickleBuffer, Span] = {}
        self._reducers: dict[type, Callable[[Any], Reduction] | None] = {}
        self._places = {
            id(getattr(sys.modules[module], name)): (module, name)
            for module, name in _SHARED_OBJECTS
            if hasattr(sys.modules.get(module), name)
        }

    def _keep_out_of_band(self, buffer: pickle.PickleBuffer) -> bool:
        """True leaves it within the pickle."""
        written = self._written_buffers.get(buffer)
        if not written and buffer.raw().nbytes < arrays.LEAST_MAPPED_BYTES:
            return True
        self.buffers.append(written or buffer)
        return False

    def write_buffers(self, writer: PartWriter) -> list[Span]:
        spans = []
        for buffer in self.buffers:
            if isinstance(buffer, pickle.PickleBuffer):
                writer.align()
                spans.append((writer.size, writer.write(buffer.raw())))
            else:
                spans.append(buffer)
        return spans

    def reducer_override(self, value: Any) -> Reduction:
        kind = type(value)
        if kind not in self._reducers:
            self._reducers[kind] = self._reducer_for(kind)
        if id(value) in self._places:
            return imported, self._places[id(value)]
        reducer = self._reducers[kind]
        return reducer(value) if reducer else NotImplemented

    def _reducer_for(self, kind: type) -> Callable[[Any], Reduction] | None:
        if issubclass(kind, type):
            return functools.partial(self._by_name_or_else, definitions.reduce_class)
        if kind in definitions.NAMED_REDUCERS:
            return functools.partial(self._by_name_or_else, definitions.NAMED_REDUCERS[kind])
        if _is_known_by_place(kind):
            return self._reduce_by_place
        by_class: dict[type, Any] = {
            **definitions.REDUCERS,
            **resources.REDUCERS,
            **leftovers.REDUCERS,
            types.ModuleType: _reduce_module,
            sqlite3.Connection: self.databases.reduce_connection,
            sqlite3.Cursor: self.databases.reduce_cursor,
            sqlite3.Row: cursors.reduce_row,
            BaseException: resources.reduce_exception,
        }
        by_name = {
            **arrays.REDUCERS,
            **libraries.REDUCERS,
            **{("polars", name): self._reduce_polars for name in polars_frames.KINDS},
            ("bs4", "PageElement"): self._soups.reduce,
            ("lxml", "_Element"): self._xml_trees.reduce,
            ("lxml", "_ElementTree"): self._xml_trees.reduce_tree,
            ("tempfile", "_TemporaryFileCloser"): resources.reduce_temporary_file,
        }
        for base in kind.__mro__:
            module = str(base.__module__)
            refusal = resources.REFUSED.get((module, base.__name__))
            if refusal:
                return functools.partial(_refuse, refusal)
            reducer: Callable[[Any], Reduction] | None = by_class.get(base) or by_name.get(
                (module.partition(".")[0], base.__name__)
            )
            if reducer and (base is kind or base not in resources.ONLY_EXACT):
                return reducer
        return self._reducer_for_instances(kind)

    def _reducer_for_instances(self, kind: type) -> Callable[[Any], Reduction] | None:
        is_users = not self._has_lasting_name(kind)
        if not is_users:
            self._note_sentinels_of(kind)
        if issubclass(kind, enum.Enum):
            return definitions.reduce_enum_member if is_users else None
        is_of_plain_package = str(kind.__module__).partition(".")[0] in libraries.PLAIN_PACKAGES
        if is_of_plain_package or instances.is_rebuilt_by_own_code(kind, is_users=is_users):
            return instances.reduce_as_it_is
        if not is_users:
            return None
        hook_owner = next(base for base in kind.__mro__ if any(name in vars(base) for name in _PICKLE_HOOKS))
        is_librarys_way = hook_owner is not object and self._has_lasting_name(hook_owner)
        return _reduce_with_attributes if is_librarys_way else None

    def _note_sentinels_of(self, kind: Any) -> None:
        """A library's own instances that have no state, and so stand for themselves alone."""
        home = kind.__module__
        is_plain = is_written_in_python(kind) and kind.__basicsize__ <= _Plain.__basicsize__
        if not is_plain or home in self._own_names or kind.__reduce_ex__ is not object.__reduce_ex__:
            return
        for name, value in vars(imported(home)).items():
            if type(value) is kind and (home in _MODULES_OF_SENTINELS or not getattr(value, "__dict__", None)):
                self._places[id(value)] = (home, name)

    def _reduce_by_place(self, value: object) -> Reduction:
        place = self._library_globals.get(id(value))
        return (imported, place) if place else NotImplemented

    @functools.cached_property
    def _library_globals(self) -> dict[int, tuple[str, str]]:
        """Where plain objects and callables are to be found, by their ids."""
        return {
            id(value): (home, name)
            for home, module in reversed(list(sys.modules.items()))
            if not {home, getattr(module, "__name__", "")} & self._own_names and not home.startswith(_GUEST_PACKAGE)
            for name, value in getattr(module, "__dict__", {}).items()
            if type(value) is object or callable(value)
        }

    def _note_imports_of(self, namespace: dict[str, Any]) -> None:
        """Generated code, such as SymPy's, runs among copies of whole libraries' globals."""
        if id(namespace) in self._known_namespaces:
            return
        self._known_namespaces.add(id(namespace))
        for value in namespace.values():
            is_callable_object = callable(value) and not isinstance(value, _PICKLED_BY_NAME)
            if is_callable_object and id(value) in self._library_globals:
                self._places[id(value)] = self._library_globals[id(value)]

    def _has_lasting_name(self, value: Any) -> bool:
        """Whether a new kernel would find it by importing its module."""
        home = getattr(value, "__module__", None)
        if not isinstance(home, str) or home in self._own_names or home.startswith(_GUEST_PACKAGE):
            return False
        try:
            return imported(home, getattr(value, "__qualname__", value.__name__)) is value
        except Exception:  # Such as for a name within a function.
            return False

    def _by_name_or_else(self, reducer: Callable[[Any], Reduction], value: Any) -> Reduction:
        if self._has_lasting_name(value):
            return NotImplemented
        if value is cursors.Cursor or value is tools.ToolError:
            return imported, ("sqlite3", "Cursor") if value is cursors.Cursor else ("builtins", "ToolError")
        if any(value is stub for stub in tools.STUBS.values()):
            return tool, (value.__name__,)
        if isinstance(value, types.FunctionType) and value.__globals__.get("__name__") not in self._own_names:
            # A library may have made it under another name, or it may be one of the kernel's patches.
            if id(value) in self._library_globals:
                return imported, self._library_globals[id(value)]
            if _is_kernels(value):
                raise UnsavableError("it holds a part of the kernel")
            self._note_imports_of(value.__globals__)
        return reducer(value)

    def _reduce_polars(self, frame: Any) -> Reduction:
        written = self._frames.get(id(frame), "it was made while the snapshot was written")
        if isinstance(written, str):
            raise UnsavableError(written)
        stand_in = pickle.PickleBuffer(bytearray())
        self._written_buffers[stand_in] = written
        return polars_frames.polars_frame, (type(frame), stand_in)


def _is_known_by_place(kind: type) -> bool:
    """One of NumPy's compiled functions may not know its own module."""
    return kind is object or kind is getattr(sys.modules.get("numpy"), "ufunc", None)


def _is_kernels(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_GUEST_PACKAGE)


def _refuse(reason: str, _: Any) -> Reduction:
    raise UnsavableError(reason)


def _reduce_module(module: types.ModuleType) -> Reduction:
    if namespaces.is_imported(module) and getattr(module, "__spec__", None):
        return imported, (module.__name__,)
    names = [name for name, other in sys.modules.items() if other is module and getattr(module, "__spec__", None)]
    return (imported, (names[0],)) if names else _refuse("it is a module that no import would give", module)


def _reduce_with_attributes(value: Any) -> Reduction:
    """For the user's subclass of a library's class, whose way of pickling knows nothing of the user's attributes."""
    reduction = value.__reduce_ex__(5)
    attributes = getattr(value, "__dict__", None)
    if not attributes or isinstance(reduction, str):
        return reduction
    function, arguments, state, items, pairs, finish = (*reduction, None, None, None, None)[:6]
    if finish or (state is not None and not hasattr(value, "__setstate__")):
        return reduction
    return function, arguments, (state, attributes), items, pairs, libraries.set_state_and_attributes
