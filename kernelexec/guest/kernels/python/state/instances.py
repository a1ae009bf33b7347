"""Instances that pickle would rebuild by running their class's own code, which has been run on them once already.

It calls `__new__` with the base's value, adds items by `append` and `__setitem__`, and asks an empty object
for `__setstate__` and for its hash. Here an object is made by its built-in base, and filled directly.
"""

import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from .definitions import is_written_in_python
from .makers import ATOMS, Reduction, maker, then

_IMMUTABLE = (int, float, complex, str, bytes, tuple, frozenset)
_MUTABLE = (dict, list, set, defaultdict, OrderedDict, deque)
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")


def _base_of(kind: type) -> Any:
    return next(base for base in kind.__mro__ if not is_written_in_python(base))


def _defines(kind: type, *names: str) -> bool:
    """In Python, and not through a built-in base."""
    own_classes = [base for base in kind.__mro__ if is_written_in_python(base) and base is not Counter]
    return any(vars(base).get(name) is not None for base in own_classes for name in names)


def is_rebuilt_by_own_code(kind: type, *, is_users: bool) -> bool:
    base = _base_of(kind)
    if base is kind or kind is Counter or base not in (object, *_IMMUTABLE, *_MUTABLE) or _defines(kind, *_HOOKS):
        return False
    if _defines(kind, "__new__"):  # A library's may give out one shared instance.
        return is_users
    return base in _MUTABLE or _defines(kind, "__getattr__", "__getattribute__", "__hash__")


@maker
def bare_instance(kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    base = _base_of(kind)
    made = base.__new__(kind, *arguments) if base in _IMMUTABLE else base.__new__(kind)
    if base in _MUTABLE:
        base.__init__(made, *arguments)
    fill_instance(made, (attributes, []))
    return made


@maker
def fill_instance(target: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, items = state
    for name, value in attributes.items():
        if isinstance(getattr(type(target), name, None), types.MemberDescriptorType):
            object.__setattr__(target, name, value)
        else:
            object.__getattribute__(target, "__dict__")[name] = value
    base = _base_of(type(target))
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(target, key, value)
    elif items:
        (set.update if base is set else base.extend)(target, items)


def attributes_of(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def reduce_as_it_is(value: Any) -> Reduction:
    base = _base_of(type(value))
    attributes = attributes_of(value)
    # In a cycle, a set may need the hash before the rest is there. That seldom depends on more than these.
    early = {name: item for name, item in attributes.items() if _is_plain(item)}
    later = {name: item for name, item in attributes.items() if name not in early}
    items = list(base.items(value) if issubclass(base, dict) else base.__iter__(value) if base in _MUTABLE else ())
    made = (bare_instance, (type(value), _arguments_of(value, base), early))
    return then(made, fill_instance, (later, items)) if later or items else made


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(type(item) in ATOMS for item in value))


def _arguments_of(value: Any, base: Any) -> tuple[Any, ...]:
    if base is defaultdict:
        return (value.default_factory,)
    if base is deque:
        return (), value.maxlen
    if base is frozenset:
        return (list(frozenset.__iter__(value)),)
    return tuple(base.__getnewargs__(value)) if base in _IMMUTABLE else ()
