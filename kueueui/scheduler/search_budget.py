"""Bounds a simulation's work. Kueue has no such limit, but it also has no request waiting for it."""

from collections.abc import Container

MAX_SEARCH_COST = 150_000  # in visits to a ClusterQueue or a candidate, by searches for preemption targets


class SearchBudget:
    """The remaining work for one cohort tree."""

    def __init__(self, max_failures: int, exempt_keys: Container[str] = ()) -> None:
        """`max_failures` limits the attempts that admit nothing. No limit applies to a Workload in `exempt_keys`."""
        self.remaining_cost, self.remaining_failures = MAX_SEARCH_COST, max_failures
        self.exempt_keys = exempt_keys
        self.preemptor_keys: set[str] = set()  # of the Workloads that have evicted others
        self.is_exceeded = False  # a search or an attempt was refused

    def is_exempt(self, workload_key: str) -> bool:
        """Preemptors share a second budget, since their victims would otherwise have stopped for nothing."""
        return workload_key in self.exempt_keys or (
            workload_key in self.preemptor_keys and self.remaining_cost > -MAX_SEARCH_COST // 2
        )

    def request_search(self, workload_key: str) -> bool:
        """Return whether the Workload may search for targets."""
        return self.is_exempt(workload_key) or self._check_limit(self.remaining_cost)

    def request_attempt(self, workload_key: str) -> bool:
        """Return whether the Workload may become the head of its queue."""
        return (
            workload_key in self.preemptor_keys or workload_key in self.exempt_keys or self.request_nonexempt_attempts()
        )

    def request_nonexempt_attempts(self) -> bool:
        """Return whether Workloads that are not in `exempt_keys` may be attempted."""
        return self._check_limit(self.remaining_failures)

    def _check_limit(self, remaining: int) -> bool:
        self.is_exceeded |= remaining <= 0
        return remaining > 0
