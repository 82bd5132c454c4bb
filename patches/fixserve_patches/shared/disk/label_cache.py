"""Keeps the labels of cache files in memory, so that a search need not open each file."""

import threading
from collections.abc import Iterable

from fixserve_patches.shared.disk.file_format import Label

_MOST_BYTES = 4 * 2**20
# A label takes this much beside its tokens.
_OVERHEAD_BYTES = 1500


class LabelCache:
    """Labels by the names of their files. Any thread may use it.

    Once it is full it takes no more. A search reads all labels in turn, so evicting the least
    recently used would make each of them a miss.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._labels: dict[str, Label] = {}
        self._bytes = 0

    def get(self, name: str) -> Label | None:
        """Return the label of this file, if it is here."""
        return self._labels.get(name)

    def add(self, name: str, label: Label) -> None:
        """Keep a label, if there is room for it."""
        with self._lock:
            if name not in self._labels and self._bytes + _size_of(label) <= _MOST_BYTES:
                self._labels[name] = label
                self._bytes += _size_of(label)

    def discard(self, name: str) -> None:
        """Forget the label of a file that was removed or replaced."""
        with self._lock:
            label = self._labels.pop(name, None)
            if label is not None:
                self._bytes -= _size_of(label)

    def keep_only(self, names: Iterable[str]) -> None:
        """Forget all other labels. Another server may have removed their files."""
        for name in set(self._labels).difference(names):
            self.discard(name)


def _size_of(label: Label) -> int:
    return len(label.tokens) + _OVERHEAD_BYTES
