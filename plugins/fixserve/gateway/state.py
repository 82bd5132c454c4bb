"""The homes of state in the gateway: a request, a loaded model, and a process."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class State:
    """Holds one object of each class. A step declares a class for what it has to remember."""

    def __init__(self) -> None:
        self._by_class: dict[type, Any] = {}

    def get(self, kind: type[T], make: Callable[[], T] | None = None) -> T:
        """Return the object of this class. The first call makes it, by default from nothing."""
        if kind not in self._by_class:
            self._by_class[kind] = make() if make else kind()
        return cast(T, self._by_class[kind])
