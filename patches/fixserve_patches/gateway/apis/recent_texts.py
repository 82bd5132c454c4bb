"""Holds the most recently used texts, in a temporary file where that is allowed."""

import sqlite3
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

# What an entry takes beside its text.
_ENTRY_BYTES = 256


class _Entry(NamedTuple):
    """An entry has either its `text` or the `row` of the database that holds it."""

    size: int
    text: str | None = None
    row: int | None = None


class RecentTexts:
    """Keeps ASCII texts up to `max_bytes`, and forgets the least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> str | None:
        """Returns the text that was kept under `key`, or None."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        entry = self._entries[key]
        if entry.row is None:
            return entry.text
        (text,) = self._database.execute(
            "SELECT text FROM texts WHERE rowid = ?", (entry.row,)
        ).fetchone()
        return str(text)

    def add(self, key: Hashable, text: str, *, may_use_disk: bool) -> bool:
        """Keeps a text, unless `key` has one. Returns False if the text alone is too large."""
        if key in self._entries:
            return True
        size = len(text) + _ENTRY_BYTES
        if size > self._max_bytes:
            return False
        while self._bytes + size > self._max_bytes:
            self._forget_oldest()
        row = self._insert(text) if may_use_disk else None
        self._entries[key] = _Entry(size, text=text) if row is None else _Entry(size, row=row)
        self._bytes += size
        return True

    @cached_property
    def _database(self) -> sqlite3.Connection:
        """Opens a database that holds 2 MB in memory, and the rest in a file that has no name."""
        database = sqlite3.connect("", isolation_level=None)
        database.execute("CREATE TABLE texts (text TEXT)")
        return database

    def _insert(self, text: str) -> int | None:
        """Returns the text's row, or None if the disk did not take it."""
        try:
            return self._database.execute("INSERT INTO texts VALUES (?)", (text,)).lastrowid
        except sqlite3.OperationalError:
            return None

    def _forget_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        self._bytes -= entry.size
        if entry.row is not None:
            # On a full disk the row stays behind, and no key leads to it.
            with suppress(sqlite3.OperationalError):
                self._database.execute("DELETE FROM texts WHERE rowid = ?", (entry.row,))
