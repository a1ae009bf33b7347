"""NumPy's arrays and pandas' frames, which pickle would cut off from the memory that they share.

An array that holds memory is saved once, and its views by their place in it.
"""

import array
import mmap
import pickle
from typing import Any

from .definitions import fill_dict, imported
from .makers import Reduction, UnsavableError, maker, then

# A smaller array gets memory of its own again. A larger one lies in the snapshot's mapping.
LEAST_MAPPED_BYTES = 2**18


def _root_of(value: Any) -> Any:
    """The last array on the way to whatever owns the memory."""
    ndarray = imported("numpy", "ndarray")
    root = value
    base = ndarray.base.__get__(root)
    while isinstance(base, ndarray) or type(base).__name__ == "DummyArray":  # `as_strided` puts that one between.
        root = base if isinstance(base, ndarray) else root
        base = ndarray.base.__get__(base) if isinstance(base, ndarray) else base.base
    return root


def _in_memory_order(value: Any) -> Any:
    """As a plain array, which is contiguous unless the memory has gaps."""
    plain = imported("numpy", "ndarray").view(value, imported("numpy", "ndarray"))
    return plain.transpose(sorted(range(plain.ndim), key=lambda axis: -plain.strides[axis]))


def _bytes_of(value: Any) -> Any:
    return _in_memory_order(value).reshape(-1).view("uint8")


def _address(value: Any) -> int:
    return int(imported("numpy", "ndarray").__array_interface__.__get__(value)["data"][0])


@maker
def array_with_data(kind: type, layout: dict[str, Any], data: Any, is_writable: bool) -> Any:
    numpy = imported("numpy")
    if len(data) >= LEAST_MAPPED_BYTES:
        made = numpy.ndarray.__new__(kind, buffer=data, **layout)
    else:
        made = numpy.ndarray.__new__(kind, **layout)
        _bytes_of(made)[:] = numpy.frombuffer(data, "uint8")
    made.flags.writeable = is_writable
    return made


@maker
def array_view(kind: type, layout: dict[str, Any], owner: Any, offset: int, is_writable: bool) -> Any:
    ndarray = imported("numpy", "ndarray")
    is_turned = isinstance(owner, ndarray) and not owner.flags.forc
    made = ndarray.__new__(kind, buffer=_in_memory_order(owner) if is_turned else owner, offset=offset, **layout)
    made.flags.writeable = is_writable
    return made


def reduce_array(value: Any) -> Reduction:
    numpy = imported("numpy")
    kind = type(value)
    has_own_way = (
        not getattr(kind.__reduce__, "__module__", "numpy").startswith("numpy") or kind.__name__ == "MaskedConstant"
    )
    if has_own_way or value.nbytes == 0:
        return NotImplemented
    made = _reduce_plain_array(numpy, value)
    attributes = {
        name: item for name, item in getattr(value, "__dict__", {}).items() if not isinstance(item, mmap.mmap)
    }
    return then(made, fill_dict, attributes) if attributes and made is not NotImplemented else made


def _reduce_plain_array(numpy: Any, value: Any) -> Reduction:
    root = _root_of(value)
    layout = {"shape": value.shape, "dtype": value.dtype, "strides": value.strides}
    is_writable = value.flags.writeable
    if not _in_memory_order(root).flags.c_contiguous:  # Its memory is another library's, so a copy must do.
        return NotImplemented
    if root is not value:
        if value.dtype.kind == "T":
            raise UnsavableError("a view of an array of StringDType cannot be saved")
        if value.dtype.hasobject and not root.flags.forc:
            raise UnsavableError("a view of a transposed array of objects cannot be saved")
        return array_view, (type(value), layout, root, _address(value) - _address(root), is_writable)
    if value.dtype.hasobject:
        return NotImplemented
    owner = value.base.obj if isinstance(value.base, memoryview) else value.base
    if isinstance(owner, bytearray | array.array):
        offset = _address(value) - _address(numpy.frombuffer(owner, "uint8"))
        return array_view, (type(value), layout, owner, offset, is_writable)
    if isinstance(value, numpy.memmap) and value.filename and value.mode != "c":
        order = "C" if value.flags.c_contiguous else "F"
        return numpy.memmap, (
            value.filename,
            value.dtype,
            "r" if value.mode == "r" else "r+",
            value.offset,
            value.shape,
            order,
        )
    return array_with_data, (type(value), layout, pickle.PickleBuffer(_bytes_of(value)), is_writable)


# pandas copies a column before a write if it knows of another that has the same memory. Memory is shared
# again after loading, so that knowledge has to be too. Otherwise a write to one frame would change another.


@maker
def share_block(block: Any, sharers: Any) -> None:
    block.refs = sharers
    sharers.add_reference(block)


@maker
def share_index(index: Any, sharers: Any) -> None:
    index._references = sharers
    sharers.add_index_reference(index)


def _reduce_block(block: Any) -> Reduction:
    return then(block.__reduce__(), share_block, block.refs)


def _reduce_index(index: Any) -> Reduction:
    reduction = index.__reduce__()
    sharers = vars(index).get("_references")
    return reduction if sharers is None else then(reduction, share_index, sharers)


# By the top-level package and the name of a class or one of its bases.
REDUCERS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): reduce_array,
    ("pandas", "Block"): _reduce_block,
    ("pandas", "BlockValuesRefs"): lambda sharers: (type(sharers), ()),
    ("pandas", "Index"): _reduce_index,
    ("pandas", "SingleBlockManager"): lambda manager: (type(manager), (manager.blocks[0], manager.axes[0])),
}
