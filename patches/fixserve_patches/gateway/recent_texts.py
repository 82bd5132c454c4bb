"""Holds the most recently used texts, in a temporary file where that is allowed."""

import sqlite3
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

# An entry takes this much beside its text.
_ENTRY_BYTES = 256


class _Entry(NamedTuple):
    """An entry has either its `text` or the `row` of the database that holds it."""

    size: int
    text: str | None = None
    row: int | None = None


class RecentTexts:
    """Keeps ASCII texts up to `max_bytes`, and forgets the least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(max_bytes, lambda entry: entry.size)

    def get(self, key: Hashable) -> str | None:
        """Return the text that was kept under `key`, or None."""
        entry = self._entries.get(key)
        if entry is None or entry.row is None:
            return entry.text if entry else None
        rows = self._database.execute("SELECT text FROM texts WHERE rowid = ?", (entry.row,))
        return str(rows.fetchone()[0])

    def add(self, key: Hashable, text: str, *, may_use_disk: bool) -> bool:
        """Keep a text, unless `key` has one. Return False if the text alone is too large."""
        if key in self._entries:
            return True
        size = len(text) + _ENTRY_BYTES
        if size > self._entries.maxsize:
            return False
        # The cache would make room by itself, but not in the database.
        while self._entries.currsize + size > self._entries.maxsize:
            self._delete_row(self._entries.popitem()[1])
        row = self._insert(text) if may_use_disk else None
        self._entries[key] = _Entry(size, text=text) if row is None else _Entry(size, row=row)
        return True

    def remove(self, key: Hashable) -> None:
        """Forget the text under `key`, if there is one."""
        if entry := self._entries.pop(key, None):
            self._delete_row(entry)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        """Open a database that holds 2 MB in memory, and the rest in a file that has no name."""
        # A cached statement would hold a copy of the last text that it was given.
        database = sqlite3.connect("", isolation_level=None, cached_statements=0)
        database.execute("CREATE TABLE texts (text TEXT)")
        return database

    def _insert(self, text: str) -> int | None:
        """Return the text's row, or None if the disk did not take it."""
        try:
            return self._database.execute("INSERT INTO texts VALUES (?)", (text,)).lastrowid
        except sqlite3.OperationalError:
            return None

    def _delete_row(self, entry: _Entry) -> None:
        if entry.row is not None:
            # On a full disk the row stays behind, and no key leads to it.
            with suppress(sqlite3.OperationalError):
                self._database.execute("DELETE FROM texts WHERE rowid = ?", (entry.row,))
