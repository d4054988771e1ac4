"""Sets for a graph in which most nodes have one or two edges. Even an empty `set` takes 216 bytes."""

from collections.abc import Hashable

type CompactSet[ItemT] = tuple[ItemT, ...] | dict[ItemT, None]

_MAX_TUPLE_SIZE = 8


def add_item[ItemT: Hashable](items: CompactSet[ItemT], item: ItemT) -> CompactSet[ItemT]:
    """Return the set with `item`. It may be `items`, mutated."""
    if isinstance(items, dict):
        items[item] = None
        return items
    if item in items:
        return items
    return (*items, item) if len(items) < _MAX_TUPLE_SIZE else dict.fromkeys((*items, item))


def discard_item[ItemT: Hashable](items: CompactSet[ItemT], item: ItemT) -> CompactSet[ItemT]:
    """Return the set without `item`. It may be `items`, mutated."""
    if isinstance(items, dict):
        items.pop(item, None)
        return items
    return tuple([other for other in items if other != item])
