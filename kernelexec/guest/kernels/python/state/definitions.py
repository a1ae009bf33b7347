"""Functions and classes that no import could bring back, as they are and not by their names.

A function keeps its place among its module's globals, instead of a copy of them. A class is rebuilt as
it now is, without its metaclass or its own hooks being run a second time.
"""

import _abc  # type: ignore[import-not-found]
import abc
import contextlib
import enum
import functools
import gc
import importlib
import marshal
import sys
import types
import typing
from collections.abc import Iterator
from importlib.util import MAGIC_NUMBER
from typing import Any

from .makers import Call, Reduction, UnsavableError, maker, then

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_FUNCTION_FIELDS = (
    "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__", "__type_params__",
)  # fmt: skip
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__", "__doc__")
_MADE_BY_PYTHON = ("_abc_impl", "__slotnames__")
_METHOD_KINDS = (types.FunctionType, classmethod, staticmethod, property)


def is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@maker
def imported(module: str, path: str = "") -> Any:
    value = sys.modules.get(module) or importlib.import_module(module)
    for name in path.split(".") if path else ():
        value = getattr(value, name)
    return value


@maker
def code(python: bytes, data: bytes) -> Any:
    if python != MAGIC_NUMBER:
        raise UnsavableError("it was compiled by another version of Python")
    return marshal.loads(data)


@maker
def function(body: types.CodeType, home: Any, name: str, closure: Any) -> Any:
    return types.FunctionType(body, vars(home) if isinstance(home, types.ModuleType) else home, name, None, closure)


@maker
def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


@maker
def fill_dict(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


@maker
def empty_cell() -> types.CellType:
    return types.CellType()


def reduce_function(value: types.FunctionType) -> Reduction:
    module = sys.modules.get(value.__globals__.get("__name__", ""))
    home = module if getattr(module, "__dict__", None) is value.__globals__ else value.__globals__
    fields = {name: getattr(value, name) for name in _FUNCTION_FIELDS if hasattr(value, name)}
    made = (function, (value.__code__, home, value.__name__, value.__closure__))
    return then(made, set_attributes, fields | vars(value))


def _reduce_cell(cell: types.CellType) -> Reduction:
    try:
        return then((empty_cell, ()), set_attributes, {"cell_contents": cell.cell_contents})
    except ValueError:
        return empty_cell, ()


@maker
def cached_function(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def reduce_cached_function(value: Any) -> Reduction:
    """What it has cached is worked out again."""
    attributes = {name: item for name, item in vars(value).items() if name != "cache_parameters"}
    return then((cached_function, (value.__wrapped__, value.cache_parameters())), fill_dict, attributes)


@maker
def empty_class(metaclass: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    builtin_metaclass: Any = next(kind for kind in metaclass.__mro__ if not is_written_in_python(kind))
    with _own_hooks_off(bases):
        made: type = builtin_metaclass.__new__(metaclass, name, bases, namespace)
    if isinstance(made, abc.ABCMeta):
        _abc._abc_init(made)
    made_classes.add(made)
    return made


made_classes: set[type] = set()  # While a snapshot is loaded.


@contextlib.contextmanager
def _own_hooks_off(bases: tuple[type, ...]) -> Iterator[None]:
    """What they did for this class, such as listing it somewhere, is in the snapshot already."""
    ancestors = {kind for base in bases for kind in base.__mro__ if kind in made_classes}
    hooks = {kind: vars(kind)["__init_subclass__"] for kind in ancestors if "__init_subclass__" in vars(kind)}
    for kind in hooks:
        type.__delattr__(kind, "__init_subclass__")
    try:
        yield
    finally:
        for kind, hook in hooks.items():
            type.__setattr__(kind, "__init_subclass__", hook)


@maker
def fill_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        type.__setattr__(kind, name, value)


@maker
def finish_class(kind: Any, state: tuple[None, dict[str, Any], list[type]]) -> None:
    _, attributes, virtual_subclasses = state
    fill_class(kind, attributes)
    for subclass in virtual_subclasses:
        kind.register(subclass)


def reduce_class(kind: type) -> Reduction:
    if not is_written_in_python(kind):
        name = next((name for name, value in vars(types).items() if value is kind), None)
        return (imported, ("types", name)) if name else NotImplemented
    own = {name: value for name, value in vars(kind).items() if not _comes_with_creation(kind, name, value)}
    namespace = {name: vars(kind)[name] for name in _NEEDED_AT_CREATION if name in vars(kind)}
    methods = {name: value for name, value in own.items() if isinstance(value, _METHOD_KINDS)}
    others = {name: value for name, value in own.items() if name not in methods}
    registered = [reference() for reference in _abc._get_dump(kind)[0]] if isinstance(kind, abc.ABCMeta) else []
    made = (empty_class, (type(kind), kind.__name__, kind.__bases__, namespace | {"__qualname__": kind.__qualname__}))
    # The methods come first, as the other attributes may hold instances that need them.
    return then(made, finish_class, (Call(fill_class, kind, methods), others, registered))


def _comes_with_creation(kind: type, name: str, value: Any) -> bool:
    is_slot = isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType) and value.__objclass__ is kind
    return is_slot or name in _MADE_BY_PYTHON


@maker
def enum_member(kind: Any, data_type: Any, arguments: tuple[Any, ...]) -> Any:
    return data_type.__new__(kind, *arguments)


def reduce_enum_member(member: enum.Enum) -> Reduction:
    """Pickle would look it up in its class, which is not whole until it has its members."""
    data_type: Any = next(kind for kind in type(member).__mro__ if not is_written_in_python(kind))
    if data_type is not object and not hasattr(data_type, "__getnewargs__"):
        _, arguments, *_ = data_type.__reduce__(member)
    else:
        arguments = () if data_type is object else data_type.__getnewargs__(member)
    return then((enum_member, (type(member), data_type, arguments)), fill_dict, dict(vars(member)))


def _reduce_type_variable(value: Any) -> Reduction:
    fields = ("bound", "covariant", "contravariant", "infer_variance", "default")
    keywords = {name: getattr(value, f"__{name}__") for name in fields if hasattr(value, f"__{name}__")}
    if keywords.get("bound") is None:
        keywords.pop("bound", None)
    kind: Any = type(value)
    return functools.partial(kind, **keywords), (value.__name__, *getattr(value, "__constraints__", ()))


def _reduce_type_alias(value: Any) -> Reduction:
    kind: Any = type(value)
    return functools.partial(kind, type_params=value.__type_params__), (value.__name__, value.__value__)


def _reduce_property(value: property) -> Reduction:
    made = (type(value), (value.fget, value.fset, value.fdel, value.__doc__))
    return then(made, fill_dict, vars(value)) if hasattr(value, "__dict__") else made


def _reduce_method_wrapper(value: Any) -> Reduction:
    return type(value), (value.__func__,)


# For what has a name in a module, where pickle would save only that name.
NAMED_REDUCERS: dict[type, Any] = {
    types.FunctionType: reduce_function,
    type(functools.cache(int)): reduce_cached_function,
    typing.NewType: lambda value: then((typing.NewType, (value.__name__, value.__supertype__)), fill_dict, vars(value)),
    **dict.fromkeys((typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple), _reduce_type_variable),
}
REDUCERS: dict[type, Any] = {
    types.CodeType: lambda value: (code, (MAGIC_NUMBER, marshal.dumps(value))),
    types.CellType: _reduce_cell,
    # Pickle would look the method up by its name, and may find another.
    types.MethodType: lambda value: (types.MethodType, (value.__func__, value.__self__)),
    types.MappingProxyType: lambda value: (types.MappingProxyType, tuple(gc.get_referents(value))),
    typing.ForwardRef: lambda value: (typing.ForwardRef, (value.__forward_arg__,)),
    property: _reduce_property,
    classmethod: _reduce_method_wrapper,
    staticmethod: _reduce_method_wrapper,
}
if sys.version_info >= (3, 12):
    NAMED_REDUCERS[typing.TypeAliasType] = _reduce_type_alias
