"""Lets a second ObjectStore share an engine's DependencyTracker, although both stores use the same keys."""

from collections.abc import Callable, Hashable
from typing import Any, override

from kueueui.diagnosis.state.dependency_tracker import DependencyTracker
from kueueui.records.base import Timestamp


class _ScopedReads(set[Hashable]):
    """Stays empty, and adds each key to the reads of the computation that runs in `parent`."""

    def __init__(self, parent: DependencyTracker, scope: Hashable) -> None:
        self._parent, self._scope = parent, scope

    @override
    def add(self, key: Hashable) -> None:
        self._parent.current_reads.add((self._scope, key))


class ScopedTracker(DependencyTracker):
    """Forwards a store's reads, memoized results and invalidations to `parent`, with each key paired with a scope."""

    def __init__(self, parent: DependencyTracker) -> None:
        super().__init__()
        self._parent = parent
        self.current_reads = _ScopedReads(parent, self)

    @override
    def get_or_compute[ResultT](self, key: Hashable, compute: Callable[..., ResultT], *args: Any) -> ResultT:
        return self._parent.get_or_compute((self, key), compute, *args)

    @override
    def has_read(self, key: Hashable) -> bool:
        return self._parent.has_read((self, key))

    @override
    def invalidate_key(self, key: Hashable) -> None:
        self._parent.invalidate_key((self, key))

    @override
    def has_passed(self, deadline: Timestamp) -> bool:
        return self._parent.has_passed(deadline)
