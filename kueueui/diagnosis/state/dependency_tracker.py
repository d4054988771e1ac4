"""Dependency tracking for incremental diagnosis.

Diagnosing every job after each watch event is too slow for a large cluster, and dependencies that each rule declared
would drift from its code. The tracker therefore records the keys that a computation reads while it runs. Invalidating
a key invalidates exactly the computations that read it, its dependents.

The computations that read the same keys share one read set, so the graph grows with the number of namespaces and not
of jobs. The reader of a memoized result has that result's read set as a key, so invalidation is transitive. A timestamp
is also a key, which `advance_clock` invalidates.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from kueueui.diagnosis.state.compact_set import CompactSet, add_item, discard_item
from kueueui.records.base import Timestamp


class _ReadSet:
    """Some keys, and the computations that read exactly those. It is discarded with its last dependent."""

    __slots__ = ("dependents", "keys")

    def __init__(self, keys: tuple[Hashable, ...]) -> None:
        self.keys = keys
        self.dependents: CompactSet[Hashable] = ()


class _Dependency:
    """A key, and the read sets that contain it. They share this instance of the key."""

    __slots__ = ("key", "read_sets")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.read_sets: CompactSet[_ReadSet] = ()


class _Memo:
    """A memoized result. `memos` are the memoized results that computing it read."""

    __slots__ = ("key", "memos", "read_set", "reader_count", "result")

    def __init__(self, key: Hashable, result: Any, read_set: _ReadSet, memos: tuple[_Memo, ...]) -> None:
        self.key, self.result, self.read_set, self.memos = key, result, read_set, memos
        self.reader_count = 0


class _Reads(NamedTuple):
    read_set: _ReadSet
    memos: tuple[_Memo, ...]


class DependencyTracker:
    def __init__(self) -> None:
        self.now: Timestamp = 0
        self.current_reads: set[Hashable] = set()  # the keys read so far by the innermost running computation
        self._current_memos: set[_Memo] = set()  # likewise
        self._reads_by_dependent: dict[Hashable, _Reads] = {}  # of the computations that are not memoized
        self._memos: dict[Hashable, _Memo] = {}
        self._read_sets: dict[tuple[Hashable, ...], _ReadSet] = {}  # by their keys
        self._by_key: dict[Hashable, _Dependency] = {}  # only the keys that are in a read set
        self._deadline_heap: list[Timestamp] = []
        self._deadline_set: set[Timestamp] = set()
        self._invalidated: set[Hashable] = set()

    def track_reads[ResultT](self, dependent: Hashable, compute: Callable[..., ResultT], *args: Any) -> ResultT:
        """Return `compute(*args)`. Once a key that it read is invalidated, `pop_invalidated` returns `dependent`."""
        outer_reads, outer_memos = self.current_reads, self._current_memos
        self.current_reads, self._current_memos = set(), set()
        try:
            return compute(*args)
        finally:
            previous = self._reads_by_dependent.get(dependent)
            reads = self._reads_by_dependent[dependent] = _Reads(*self._register_current_reads(dependent))
            self.current_reads, self._current_memos = outer_reads, outer_memos
            if previous:
                if previous.read_set is not reads.read_set:
                    self._detach_dependent(dependent, previous.read_set)
                self._release_memos(previous.memos)

    def get_or_compute[ResultT](self, key: Hashable, compute: Callable[..., ResultT], *args: Any) -> ResultT:
        """Return `compute(*args)`, memoized under `key` until it is invalidated or has no readers."""
        reads, memos = self.current_reads, self._current_memos
        if (memo := self._memos.get(key)) is None:
            self.current_reads, self._current_memos = set(), set()
            try:
                memo = self._memos[key] = _Memo(key, compute(*args), *self._register_current_reads(key))
            except Exception:  # the caller may handle the error, and its result then depends on what caused it
                reads |= self.current_reads
                memos |= self._current_memos
                raise
            finally:
                self.current_reads, self._current_memos = reads, memos
        reads.add(memo.read_set)
        memos.add(memo)
        result: ResultT = memo.result
        return result

    def _register_current_reads(self, dependent: Hashable) -> tuple[_ReadSet, tuple[_Memo, ...]]:
        # Equal sets can iterate in different orders. That is rare, and only prevents sharing.
        keys, memos = tuple(self.current_reads), tuple(self._current_memos)
        read_set = self._read_sets.get(keys) or self._create_read_set(keys)
        read_set.dependents = add_item(read_set.dependents, dependent)
        for memo in memos:
            memo.reader_count += 1
        return read_set, memos

    def _create_read_set(self, keys: Iterable[Hashable]) -> _ReadSet:
        by_key = self._by_key
        dependencies = [by_key.get(key) or by_key.setdefault(key, _Dependency(key)) for key in keys]
        read_set = _ReadSet(tuple([dependency.key for dependency in dependencies]))
        self._read_sets[read_set.keys] = read_set
        for dependency in dependencies:
            dependency.read_sets = add_item(dependency.read_sets, read_set)
        return read_set

    def has_read(self, key: Hashable) -> bool:
        """Return whether the running computation has read `key`, directly or through a memoized result."""
        if key not in self._by_key:
            return key in self.current_reads
        unvisited, visited = list(self.current_reads), set(self.current_reads)
        while unvisited and key not in visited:
            if isinstance(read := unvisited.pop(), _ReadSet):
                keys = set(read.keys) - visited
                unvisited += keys
                visited |= keys
        return key in visited

    def remove_dependent(self, dependent: Hashable) -> None:
        if reads := self._reads_by_dependent.pop(dependent, None):
            self._detach_dependent(dependent, reads.read_set)
            self._release_memos(reads.memos)

    def _detach_dependent(self, dependent: Hashable, read_set: _ReadSet) -> None:
        if dependent in read_set.dependents:  # otherwise `read_set` was invalidated
            read_set.dependents = discard_item(read_set.dependents, dependent)
            if not read_set.dependents:
                self._discard_read_set(read_set)

    def _discard_read_set(self, read_set: _ReadSet) -> None:
        del self._read_sets[read_set.keys]
        for key in read_set.keys:
            if dependency := self._by_key.get(key):
                dependency.read_sets = discard_item(dependency.read_sets, read_set)
                if not dependency.read_sets:
                    del self._by_key[key]

    def _release_memos(self, memos: Iterable[_Memo]) -> None:
        for memo in memos:
            memo.reader_count -= 1
            if not memo.reader_count:
                if self._memos.get(memo.key) is memo:  # otherwise it was invalidated
                    del self._memos[memo.key]
                    self._detach_dependent(memo.key, memo.read_set)
                self._release_memos(memo.memos)

    def invalidate_key(self, key: Hashable) -> None:
        """Invalidate the dependents of `key`, transitively."""
        if (dependency := self._by_key.pop(key, None)) is None:
            return
        for read_set in dependency.read_sets:
            if not read_set.dependents:  # an earlier iteration has discarded it
                continue
            dependents, read_set.dependents = read_set.dependents, ()
            self._discard_read_set(read_set)
            self.invalidate_key(read_set)
            for dependent in dependents:
                if dependent in self._reads_by_dependent:
                    self._invalidated.add(dependent)
                # A result that has readers retains its `memos` until they have run again, and so can reuse them.
                elif (memo := self._memos.pop(dependent, None)) and not memo.reader_count:
                    self._release_memos(memo.memos)

    def pop_invalidated(self) -> set[Hashable]:
        """Return and clear the dependents that were invalidated since the previous call."""
        invalidated, self._invalidated = self._invalidated, set()
        self.current_reads.clear()
        self._current_memos.clear()
        return invalidated

    def has_passed(self, deadline: Timestamp) -> bool:
        """Return whether `deadline` has passed. If not, the running computation is invalidated at `deadline`."""
        if self.now >= deadline:
            return True
        self.current_reads.add(deadline)
        if deadline not in self._deadline_set:
            self._deadline_set.add(deadline)
            heapq.heappush(self._deadline_heap, deadline)
        return False

    def advance_clock(self, now: Timestamp) -> None:
        self.now = now
        while self._deadline_heap and self._deadline_heap[0] <= now:
            deadline = heapq.heappop(self._deadline_heap)
            self._deadline_set.discard(deadline)
            self.invalidate_key(deadline)

    @property
    def next_deadline(self) -> Timestamp | None:
        return self._deadline_heap[0] if self._deadline_heap else None
