"""A cache whose entries are validated against the stored values that they were computed from."""

from collections.abc import Callable

_MAX_ENTRY_COUNT = 1024


class InputCache[ValueT]:
    """Keeps the latest value for each name. Threads share it, so callers must not mutate a value."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[object, ValueT]] = {}

    def get_or_compute(self, name: str, inputs: object, compute: Callable[[], ValueT]) -> ValueT:
        """Return `compute()`, or its last result for `name` if that had equal `inputs`.

        `inputs` must have everything that `compute` reads. Unchanged documents decode to the same objects, which
        compare by identity.
        """
        entry = self._entries.get(name)
        if entry is None or entry[0] != inputs:
            if len(self._entries) >= _MAX_ENTRY_COUNT:
                self._entries.clear()
            entry = self._entries[name] = inputs, compute()
        return entry[1]
