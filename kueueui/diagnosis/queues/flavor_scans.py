"""Finds the heads that Kueue attempts in every cycle without ever restarting their whole flavor scan.

Kueue keeps a scan position for each pod set, in `LastAssignment`, and with `PRESERVE_SCAN_PROGRESS` a change of quota
does not reset that of a head. Two pod sets can restart their scans in alternate cycles, so that the Workload is never
attempted with the first flavor for both. It then always has untried flavors, so it stays the head even under
BestEffortFIFO. Its status message shows only one attempt of that sequence.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product

from kueueui.records.base import find_condition
from kueueui.records.job_diagnosis import JobDiagnosis, WorkloadRequest
from kueueui.scheduler.flavor_assigner import get_assignment
from kueueui.scheduler.snapshot import Snapshot, build_pending_workload_info

type ScanCycle = list[tuple[int, ...]]  # the first flavor indexes of consecutive failed attempts, which then repeat

_MAX_CANDIDATES = 100  # of one queue
_MAX_SCAN_POSITIONS = 64  # of one job
_POD_SET_FAILURE = re.compile(r"couldn't assign flavors to pod set (\S+): ([^;]*)")
_FLAVOR_NAME = re.compile(r'flavor "?([\w.-]*\w)')


def find_looping_head(
    jobs: Iterable[JobDiagnosis], first_nominated_key: str, get_snapshot: Callable[[], Snapshot]
) -> JobDiagnosis | None:
    """Return the job whose scan loops, among `jobs` in queue order up to and including the first that fits."""
    for job in islice(jobs, _MAX_CANDIDATES):
        if not job.inadmissible and _has_skipped_first_flavors(job) and () not in find_scan_cycle(job, get_snapshot):
            return job
        if job.key == first_nominated_key:
            break
    return None


def _has_skipped_first_flavors(job: JobDiagnosis) -> bool:
    """Return whether each pod set that failed in Kueue's last attempt had resumed its scan after its first flavor.

    A pod set that fails a whole scan has a reason for every flavor, and starts over when quota is released.
    """
    request = job.workload_request
    if not (request and len(request.groups) > 1 and (condition := find_condition(job.conditions, "QuotaReserved"))):
        return False
    tried_flavors = {name: _FLAVOR_NAME.findall(text) for name, text in _POD_SET_FAILURE.findall(condition.message)}
    failed_groups = [group for group in request.groups if group.flavors and tried_flavors.get(group.pod_set)]
    return bool(failed_groups) and all(group.flavors[0] not in tried_flavors[group.pod_set] for group in failed_groups)


def find_scan_cycle(job: JobDiagnosis, get_snapshot: Callable[[], Snapshot]) -> ScanCycle:
    """The job is still pending, so its attempts are in a cycle without an admissible one, if such a cycle exists."""
    request, workload = job.workload_request, build_pending_workload_info(job)
    if not (request and request.feasible and len(request.groups) > 1):
        return [()]
    seen_positions: set[tuple[int, ...]] = set()
    for position in _iter_scan_positions(request):
        path = []
        while position not in seen_positions and len(seen_positions) < _MAX_SCAN_POSITIONS:
            seen_positions.add(position)
            if (assignment := get_assignment(get_snapshot(), workload, position)).is_admissible:
                break
            path.append(position)
            position = assignment.next_flavor_indexes
        if position in path:
            return path[path.index(position) :]
    return [()]


def _iter_scan_positions(request: WorkloadRequest) -> Iterator[tuple[int, ...]]:
    flavor_counts = [len(group.flavors) for group in request.groups]
    if any(count > 1 for count in flavor_counts):
        yield ()
        yield from islice(product(*map(range, flavor_counts)), 1, _MAX_SCAN_POSITIONS)
