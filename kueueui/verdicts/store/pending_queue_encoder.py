"""Encodes the order of each ClusterQueue's pending jobs incrementally."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from operator import is_not

from kueueui.verdicts.store.queue_state import StoredPendingQueue


class PendingQueueEncoder:
    """Reuses the unchanged head and tail of a queue's previous body, since a long queue has thousands of ids.

    `row_ids` is by job key. The id of a key must not change while the key is in a queue.
    """

    def __init__(self, row_ids: Mapping[str, int]) -> None:
        self._row_ids = row_ids
        self._previous: dict[str, tuple[Sequence[str], array[int]]] = {}  # by ClusterQueue: the keys and their ids

    def encode_queue(self, name: str, keys: Sequence[str]) -> bytes:
        """Return the body of a StoredPendingQueue. `keys` is retained, and must not be mutated."""
        previous_keys, ids = self._previous.pop(name, ((), array("q")))
        max_count = min(len(keys), len(previous_keys))
        head_count = _get_common_prefix_length(keys, previous_keys, max_count)
        tail_count = _get_common_prefix_length(reversed(keys), reversed(previous_keys), max_count - head_count)
        changed_keys = keys[head_count : len(keys) - tail_count]
        ids[head_count : len(ids) - tail_count] = array("q", map(self._row_ids.__getitem__, changed_keys))
        if keys:
            self._previous[name] = keys, ids
        return StoredPendingQueue.encode_ids(ids)


def _get_common_prefix_length(first: Iterable[str], second: Iterable[str], max_count: int) -> int:
    """Items are compared by identity, and the result is at most `max_count`."""
    return next(compress(range(max_count), map(is_not, first, second, strict=False)), max_count)
