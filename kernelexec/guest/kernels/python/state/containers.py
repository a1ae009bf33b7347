"""Subclasses of those containers whose way of pickling calls the class, as if it took what its base takes."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from .makers import Reduction, maker, then

_BASES = (defaultdict, OrderedDict, Counter, deque, set)


def _base_of(kind: type) -> Any:
    return next((base for base in _BASES if issubclass(kind, base)), None)


def has_inherited_reduction(kind: Any) -> bool:
    base = _base_of(kind)
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__")
    is_subclass = base is not None and kind is not base and not hasattr(kind, "__setstate__")
    return is_subclass and all(getattr(kind, name) is getattr(base, name) for name in hooks)


@maker
def empty_container(kind: Any, arguments: tuple[Any, ...]) -> Any:
    base = _base_of(kind)
    container = base.__new__(kind)
    base.__init__(container, *arguments)
    return container


@maker
def fill_container(container: Any, state: tuple[Any, list[Any]]) -> None:
    """By the base's own methods, as what the subclass's did to the items has been done."""
    attributes, items = state
    base = _base_of(type(container))
    in_dict, in_slots = attributes if isinstance(attributes, tuple) else (attributes, None)
    for name, value in {**(in_dict or {}), **(in_slots or {})}.items():
        object.__setattr__(container, name, value)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (deque.extend if base is deque else set.update)(container, items)


def reduce_subclass(container: Any) -> Reduction:
    base = _base_of(type(container))
    arguments: tuple[Any, ...] = ()
    if base is defaultdict:
        arguments = (container.default_factory,)
    elif base is deque:
        arguments = ((), container.maxlen)
    items = list(base.items(container) if issubclass(base, dict) else base.__iter__(container))
    return then((empty_container, (type(container), arguments)), fill_container, (container.__getstate__(), items))
