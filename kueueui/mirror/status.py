"""The application's clock, and the freshness and coverage of the mirror."""

from kueueui.mirror.clock import get_cluster_time
from kueueui.mirror.models import MirrorState
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.watch_state import WatchState, decode_watch_states
from kueueui.records.base import FrozenStruct, Timestamp
from kueueui.records.snapshot import Coverage

HEARTBEAT_SECONDS = 5  # interval at which the mirror and diagnose steps write a timestamp when nothing changes
STALE_SECONDS = 30
MAX_LIVE_AGE_SECONDS = 3 * HEARTBEAT_SECONDS


class Status(FrozenStruct, frozen=True, kw_only=True):
    """The mirror's freshness and coverage at time `now`."""

    now: Timestamp
    kinds: tuple[WatchState, ...]
    coverage: Coverage
    as_of: Timestamp | None  # all stored data was current at this time or later; None before the first diagnosis
    polling: bool  # the mirror step's last heartbeat is within STALE_SECONDS
    server: str

    @property
    def synced(self) -> bool:
        """True once every kind has been listed or has failed, and every job has been diagnosed."""
        return self.as_of is not None

    @property
    def age(self) -> float | None:
        """Seconds since `as_of`."""
        return None if self.as_of is None else max(0, self.now - self.as_of)

    @property
    def stale(self) -> bool:
        has_failing_kind = any(watch.problem and watch.kind in self.coverage.stale for watch in self.kinds)
        return has_failing_kind or (self.age or 0) > STALE_SECONDS

    @property
    def is_live(self) -> bool:
        """Whether the verdicts are recent enough to be pushed to people, which is stricter than `not stale`."""
        is_lagging = self.age is None or self.age > MAX_LIVE_AGE_SECONDS
        # The diagnosis already suppresses the causes that depend on other unread kinds.
        return not (is_lagging or self.coverage.stale or "Workload" in self.coverage.unread)

    @property
    def has_all_workloads(self) -> bool:
        return self.coverage.namespaces is None and "Workload" not in self.coverage.unread

    def find_gap(self, previous_read_at: Timestamp | None, min_seconds: float) -> tuple[Timestamp, Timestamp] | None:
        """Return the interval since `previous_read_at` whose Workload events a relist skipped, if any."""
        ended_at = max((watch.gap_ended_at or 0 for watch in self.kinds if watch.kind == "Workload"), default=0)
        return (previous_read_at, ended_at) if previous_read_at and ended_at - previous_read_at > min_seconds else None

    @property
    def kinds_with_problems(self) -> list[WatchState]:
        return [watch for watch in self.kinds if watch.problem]

    @property
    def starting(self) -> list[WatchState]:
        return [watch for watch in self.kinds if watch.state == "starting"]

    @property
    def can_diagnose(self) -> bool:
        has_current_kind = any(watch.state == "current" and not watch.optional for watch in self.kinds)
        return self.polling and has_current_kind and not self.starting

    @property
    def received_count(self) -> int:
        """The count of objects listed so far. `received / expected` is the progress of the first sync."""
        return sum(watch.received_count for watch in self.kinds)

    @property
    def expected_count(self) -> int:
        return sum(watch.expected_count or watch.received_count for watch in self.kinds)


def get_current_time() -> Timestamp:
    """Return the cluster's time, with one single-row query."""
    return get_cluster_time(read_mirror_state())


def get_current_status() -> Status:
    """Return the mirror's status, with one single-row query."""
    return build_status(read_mirror_state())


def read_mirror_state() -> MirrorState:
    """Return the singleton row, or an unsaved default if nothing has been mirrored."""
    return next(iter(MirrorState.objects.all()), MirrorState())


def build_status(mirror_state: MirrorState) -> Status:
    now = get_cluster_time(mirror_state)
    heartbeat_at = mirror_state.heartbeat_at
    polling = heartbeat_at is not None and now - heartbeat_at <= STALE_SECONDS
    # After an upgrade, no kind counts as read until the mirror step has reset the mirror.
    is_current_schema = mirror_state.schema_version == get_schema_version()
    watch_states = decode_watch_states(mirror_state.watch_states) if is_current_schema else []
    unread_reasons: dict[str, str] = {}
    stale_since: dict[str, Timestamp] = {}
    for watch in watch_states:
        if watch.optional:
            continue
        if watch.listed_at is None:
            unread_reasons[watch.kind] = _get_unread_reason(watch)
        elif not (watch.healthy and polling):
            current_at = (heartbeat_at if watch.healthy else watch.current_at) or 0
            stale_since[watch.kind] = min(current_at, stale_since.get(watch.kind, current_at))
    diagnosed_at = mirror_state.diagnosed_at
    namespaces = None if mirror_state.namespaces is None else tuple(mirror_state.namespaces)
    return Status(
        now=now,
        kinds=tuple(watch_states),
        coverage=Coverage(
            unread_reasons,
            stale_since,
            namespaces,
            from_file=mirror_state.stopped_at is not None,
            lacks_events=any(watch.is_assumed_empty for watch in watch_states),
        ),
        as_of=None if diagnosed_at is None else min(diagnosed_at, heartbeat_at or 0, *stale_since.values()),
        polling=polling,
        server=mirror_state.server,
    )


def _get_unread_reason(watch: WatchState) -> str:
    """Return a reason that every tenant may read: it contains no tenant's namespace and no API server error."""
    if watch.state == "unread":
        return watch.problem
    return "listing them is forbidden" if watch.state == "forbidden" else "they could not be listed"
