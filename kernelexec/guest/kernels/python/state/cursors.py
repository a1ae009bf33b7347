"""SQLite's cursors and rows."""

import contextlib
import sqlite3
from typing import Any

from .definitions import set_attributes
from .makers import Reduction, maker


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@maker
def closed_sqlite(is_cursor: bool) -> Any:
    connection = sqlite3.connect(":memory:")
    cursor = connection.cursor()
    connection.close()
    return cursor if is_cursor else connection


class Cursor(sqlite3.Cursor):
    """Gives what its statement had left to give, until it is given another."""

    _saved: dict[str, Any] | None = None

    def __getattribute__(self, name: str) -> Any:
        saved = super().__getattribute__("_saved")
        if saved is not None and name.startswith("execute"):
            self._saved = None
        elif saved is not None and name in saved:
            return saved[name]
        return super().__getattribute__(name)

    def __next__(self) -> Any:
        return super().__next__() if self._saved is None else next(self._saved["rows"])

    def fetchone(self) -> Any:
        return next(self, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return [row for _, row in zip(range(self.arraysize if size is None else size), self, strict=False)]

    def fetchall(self) -> list[Any]:
        return list(self)


@maker
def sqlite_cursor(connection: sqlite3.Connection, attributes: dict[str, Any], saved: dict[str, Any]) -> Any:
    cursor = Cursor(connection)
    set_attributes(cursor, attributes)
    cursor._saved = saved
    return cursor


def reduce_cursor(cursor: sqlite3.Cursor) -> Reduction:
    saved = {name: getattr(cursor, name) for name in ("description", "lastrowid", "rowcount")}
    try:
        saved["rows"] = iter(cursor.fetchall())
    except sqlite3.ProgrammingError:
        return closed_sqlite, (True,)
    attributes = {name: getattr(cursor, name) for name in ("arraysize", "row_factory")}
    return sqlite_cursor, (cursor.connection, attributes, saved)


@maker
def sqlite_row(names: list[str], values: tuple[Any, ...]) -> sqlite3.Row:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        cursor = connection.execute(f"SELECT {', '.join(f'0 AS {quoted(name)}' for name in names)}")
        return sqlite3.Row(cursor, values)


def reduce_row(row: sqlite3.Row) -> Reduction:
    return sqlite_row, (row.keys(), tuple(row))
