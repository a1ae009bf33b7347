"""SQLite's connections. A file is opened again, and a database in memory is copied.

A transaction that is open stays open: its changes are made again on top of what was committed.
"""

import contextlib
import ctypes
import gc
import sqlite3
from collections.abc import Iterator
from typing import Any

from .cursors import closed_sqlite, quoted, reduce_cursor
from .definitions import set_attributes
from .makers import Reduction, maker, then

_ATTRIBUTES = ("isolation_level", "row_factory", "text_factory")
_PRAGMAS = ("foreign_keys", "recursive_triggers", "query_only", "busy_timeout", "ignore_check_constraints")
_ADDED_NAMES = "SELECT name FROM pragma_function_list WHERE NOT builtin UNION SELECT name FROM pragma_collation_list"
_DETECT_TYPES_OFFSET = object.__basicsize__ + 2 * ctypes.sizeof(ctypes.c_void_p)  # No attribute gives it.
_SCHEMA = "SELECT type, name, sql FROM {}.sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite_%'"


def _rows(connection: sqlite3.Connection, query: str) -> list[Any]:
    cursor = sqlite3.Cursor(connection)  # Unlike `execute`, this has no row factory.
    return cursor.execute(query).fetchall()


@maker
def sqlite_connection(kind: Any, detect_types: int, databases: list[tuple[str, str, bytes | None]]) -> Any:
    """Each database has its name, and its file or else its committed content."""
    connection = kind.__new__(kind)
    sqlite3.Connection.__init__(connection, databases[0][1] or ":memory:", detect_types=detect_types)
    for name, path, content in databases:
        if name not in ("main", "temp"):
            connection.execute(f"ATTACH ? AS {quoted(name)}", (path or ":memory:",))
        if content and name == "temp":  # That one cannot be deserialized.
            _make_equal(connection, name, content)
            connection.commit()
        elif content and name == "main":
            with _opened(content) as copy:
                copy.backup(connection)  # A deserialized database could not grow past 1 GiB.
        elif content:
            connection.deserialize(content, name=name)
    return connection


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(":memory:")) as copy:
        if content:
            # These two bytes would ask for a write-ahead log, which a database in memory cannot have.
            copy.deserialize(content[:18] + b"\1\1" + content[20:])
        yield copy


def _make_equal(connection: sqlite3.Connection, name: str, content: bytes) -> None:
    """Change the database `name` until it is like `content`, within a transaction that is left open."""
    schema = quoted(name)
    if not connection.in_transaction:
        connection.execute("BEGIN")
    with _opened(content) as model, _without_side_effects(connection):
        wanted = _rows(model, _SCHEMA.format("main"))
        for kind, item, sql in reversed(_rows(connection, _SCHEMA.format(schema))):
            if (kind, item, sql) not in wanted:
                connection.execute(f"DROP {kind} IF EXISTS {schema}.{quoted(item)}")
        for kind, item, sql in wanted:
            if (kind, item, sql) not in _rows(connection, _SCHEMA.format(schema)):
                # SQLite stores the statement with the name straight after these words, and no schema.
                head, word, tail = sql.partition(f" {kind.upper()} ")
                connection.execute(f"{head}{word}{schema}.{tail}")
        tables = _rows(
            model, "SELECT name, wr FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'shadow')"
        )
        for table, lacks_rowid in sorted(tables, key=lambda entry: entry[0].startswith("sqlite_")):
            if table != "sqlite_schema":
                _copy_rows(model, connection, table, f"{schema}.{quoted(table)}", has_rowid=not lacks_rowid)


def _copy_rows(
    model: sqlite3.Connection, connection: sqlite3.Connection, table: str, target: str, *, has_rowid: bool
) -> None:
    columns = [quoted(row[1]) for row in _rows(model, f"PRAGMA table_info({quoted(table)})")]
    columns += ["_rowid_"] if has_rowid else []
    connection.execute(f"DELETE FROM {target}")
    rows = model.execute(f"SELECT {', '.join(columns)} FROM {quoted(table)}")
    connection.executemany(
        f"INSERT INTO {target} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", rows
    )


@contextlib.contextmanager
def _without_side_effects(connection: Any) -> Iterator[None]:
    """What triggers and foreign keys did is in the content already."""
    switches = [getattr(sqlite3, f"SQLITE_DBCONFIG_ENABLE_{name}") for name in ("TRIGGER", "FKEY")]
    before = {switch: connection.getconfig(switch) for switch in switches}
    for switch in switches:
        connection.setconfig(switch, False)
    yield
    for switch, was_on in before.items():
        connection.setconfig(switch, was_on)


@maker
def finish_sqlite_connection(connection: Any, state: tuple[dict[str, Any], dict[str, int], Any]) -> None:
    attributes, pragmas, uncommitted = state
    set_attributes(connection, {"isolation_level": attributes.pop("isolation_level")})  # Which may commit.
    connection.execute(f"PRAGMA foreign_keys = {pragmas.pop('foreign_keys')}")  # Which a transaction would ignore.
    for name, content in uncommitted.items():
        _make_equal(connection, name, content)
    for name, value in pragmas.items():
        connection.execute(f"PRAGMA {name} = {value}")
    set_attributes(connection, attributes)


class Databases:
    """Reading a connection or cursor uses it up, which harms only this fork. So each is read once."""

    def __init__(self) -> None:
        self.lost: dict[str, str] = {}
        self._reductions: dict[int, Reduction] = {}

    def reduce_connection(self, connection: sqlite3.Connection) -> Reduction:
        if _is_closed(connection):
            return closed_sqlite, (False,)
        if id(connection) not in self._reductions:
            for cursor in gc.get_referrers(connection):
                if isinstance(cursor, sqlite3.Cursor):
                    self.reduce_cursor(cursor)  # While it still sees what is not committed.
            self._reductions[id(connection)] = _reduce_connection(connection)
            with _opened(b"") as new:
                added = set(_rows(connection, _ADDED_NAMES)) - set(_rows(new, _ADDED_NAMES))
            self.lost |= {f"SQL's {name}": "SQLite does not give back what was registered with it" for (name,) in added}
        return self._reductions[id(connection)]

    def reduce_cursor(self, cursor: sqlite3.Cursor) -> Reduction:
        if id(cursor) not in self._reductions:
            self._reductions[id(cursor)] = reduce_cursor(cursor)
        return self._reductions[id(cursor)]


def _is_closed(connection: sqlite3.Connection) -> bool:
    try:
        return connection.total_changes < 0
    except sqlite3.ProgrammingError:
        return True


def _content_of(connection: sqlite3.Connection, name: str) -> bytes:
    is_empty = _rows(connection, f"PRAGMA {quoted(name)}.page_count") == [(0,)]
    return b"" if is_empty else connection.serialize(name=name)


def _reduce_connection(connection: Any) -> Reduction:
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES} | getattr(connection, "__dict__", {})
    if getattr(connection, "autocommit", -1) != -1:
        attributes["autocommit"] = connection.autocommit
    connection.text_factory = str
    pragmas = {name: _rows(connection, f"PRAGMA {name}")[0][0] for name in _PRAGMAS}
    paths = {name: path for _, name, path in _rows(connection, "PRAGMA database_list")}
    uncommitted = {name: _content_of(connection, name) for name in paths} if connection.in_transaction else {}
    # A file's journal will undo the transaction there. A rollback from here would write to the session's file.
    can_roll_back = not any(paths.values())
    if connection.in_transaction and can_roll_back:
        connection.execute("ROLLBACK")
    databases = [(name, path, None if path else _content_of(connection, name)) for name, path in paths.items()]
    detect_types = ctypes.c_int.from_address(id(connection) + _DETECT_TYPES_OFFSET).value
    made = (sqlite_connection, (type(connection), detect_types, databases))
    return then(made, finish_sqlite_connection, (attributes, pragmas, uncommitted))
