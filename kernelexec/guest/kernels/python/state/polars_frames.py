"""Polars' frames. Writing one needs its threads, which a fork does not have, so the kernel itself writes them first."""

import gc
import io
import sys
from typing import Any

from ...snapshots.parts import PartWriter, Span, reason_for
from .definitions import imported
from .makers import maker

KINDS = ("DataFrame", "LazyFrame", "Series")


class _Target(io.RawIOBase):
    def __init__(self, writer: PartWriter) -> None:
        self._writer = writer

    def write(self, data: Any) -> int:
        return self._writer.write(data)


def write_all(writer: PartWriter) -> dict[int, Span | str]:
    """Return where each frame is, or why it could not be written, by its id."""
    polars = sys.modules.get("polars")
    if not hasattr(polars, "LazyFrame"):
        return {}
    kinds = tuple(getattr(polars, name) for name in KINDS)
    written: dict[int, Span | str] = {}
    for frame in [item for item in gc.get_objects() if issubclass(type(item), kinds)]:
        start = writer.size
        try:
            (frame.to_frame() if isinstance(frame, kinds[-1]) else frame).serialize(_Target(writer))
            written[id(frame)] = (start, writer.size - start)
        except Exception as error:
            written[id(frame)] = reason_for(error)
    return written


@maker
def polars_frame(kind: Any, data: Any) -> Any:
    polars = imported("polars")
    reader = polars.LazyFrame if issubclass(kind, polars.LazyFrame) else polars.DataFrame
    frame = reader.deserialize(io.BytesIO(data))
    if issubclass(kind, polars.Series):
        frame = frame.to_series()
    frame.__class__ = kind
    return frame
