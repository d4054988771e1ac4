"""The base class of the reader threads: the retry loop, and a bounded queue of updates for the batch writer."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from django.db import connection

from kueueui.cluster.client import Client
from kueueui.cluster.discovery import Discovery
from kueueui.cluster.errors import ClusterError
from kueueui.mirror.cluster_identity import describe_cluster_mismatch
from kueueui.mirror.models import MirrorState
from kueueui.mirror.watch_state import WatchState
from kueueui.records.base import Record, Timestamp
from kueueui.sync.mirror.references import ReferenceBarrier
from kueueui.sync.runner import Backoff

logger = logging.getLogger(__name__)

MAX_QUEUE_SIZE = 2000  # per reader, in records plus updates; above this, the reader blocks until the writer dequeues
DISCOVERY_CACHE_SECONDS = 3
# A kind that stays forbidden this long is assumed to be revoked on purpose. Its records are deleted, so that they do
# not keep the mirror stale.
FORBIDDEN_EXPIRY_SECONDS = 24 * 3600


class ReaderStopped(Exception):
    """Unwinds a reader thread after `MirrorSession.stopped` is set."""


@dataclass(frozen=True, slots=True)
class Update:
    """A reader's output. An update commits atomically, so `watch_state.cursor` is never ahead of the stored rows."""

    watch_state: WatchState
    records: Sequence[Record] = ()
    deleted_uids: Collection[str] = ()  # applied after `records`
    retained_uids: Collection[str] | None = None  # every UID of a complete list; the watch's other rows are deleted
    lease_checked_at: Timestamp | None = None
    enqueued_at: float = field(default_factory=time.monotonic)


class MirrorSession:
    """The state that the readers and the writer share during one run of the mirror step."""

    def __init__(self, client: Client, mirror_state: MirrorState) -> None:
        self.client = client
        self.clock = client.clock
        self.reference_barrier = ReferenceBarrier()
        self.discovery = Discovery(client, DISCOVERY_CACHE_SECONDS)
        self.cluster_uid = mirror_state.cluster_uid
        self.server = mirror_state.server
        self.stopped = threading.Event()
        self.updates_available = threading.Event()

    def verify_cluster_identity(self) -> None:
        """Raise ClusterError if the client's server is not the cluster that the database mirrors."""
        cluster_uid, server = self.discovery.get_cluster_uid(), self.client.server
        expected = MirrorState(cluster_uid=self.cluster_uid, server=self.server)
        if message := describe_cluster_mismatch(expected, cluster_uid, server):
            raise ClusterError(message)
        self.cluster_uid = cluster_uid or self.cluster_uid
        self.server = server


class ResourceReader(ABC):
    """Reads one kind in its own thread, and enqueues Updates. `rbac_rule` is reported when a read returns 403."""

    def __init__(self, session: MirrorSession, watch_state: WatchState, rbac_rule: str) -> None:
        self.session = session
        self.watch_state = watch_state
        self._rbac_rule = rbac_rule
        self._queue: deque[Update] = deque()
        self._queue_size = 0
        self._queue_not_full = threading.Condition()
        self._backoff = Backoff()
        self._forbidden_at = 0.0

    @abstractmethod
    def read_resource(self) -> None:
        """Enqueue updates until an error is raised or a relist is due."""

    def run(self) -> None:
        """Call read_resource() repeatedly, with backoff after errors, until the session stops."""
        try:
            while True:
                self._attempt_read()
        except ReaderStopped:
            connection.close()

    def dequeue_updates(self, is_ready: Callable[[Update], bool]) -> list[Update]:
        """Remove and return the queued updates that precede the first one for which `is_ready` is false."""
        updates = []
        with self._queue_not_full:
            while self._queue and is_ready(self._queue[0]):
                update = self._queue.popleft()
                self._queue_size -= len(update.records) + 1
                updates.append(update)
            self._queue_not_full.notify()
        return updates

    def enqueue_update(
        self,
        records: Sequence[Record] = (),
        *,
        deleted_uids: Collection[str] = (),
        retained_uids: Collection[str] | None = None,
        lease_checked_at: Timestamp | None = None,
    ) -> None:
        """Enqueue an Update with the current watch state, blocking while the queue is full."""
        update = Update(self.watch_state, records, deleted_uids, retained_uids, lease_checked_at)
        with self._queue_not_full:
            while self._queue_size > MAX_QUEUE_SIZE and not self.session.stopped.is_set():
                self._queue_not_full.wait(1)
            self._queue.append(update)
            self._queue_size += len(records) + 1
        self.session.updates_available.set()
        self.sleep_unless_stopped(0)

    def update_state(self, **fields: Any) -> None:
        """Replace `fields` of the watch state. The change is stored with the next enqueued update."""
        self.watch_state = msgspec.structs.replace(self.watch_state, **fields)

    def mark_current(self, **fields: Any) -> None:
        self.update_state(
            **{"state": "current", "problem": "", "rbac_rule": "", "current_at": self.session.clock.get_time()} | fields
        )

    def mark_syncing(self) -> None:
        if self.watch_state.healthy:
            self.update_state(state="syncing")

    def sleep_unless_stopped(self, seconds: float) -> None:
        """Sleep for `seconds`, or raise ReaderStopped as soon as the session stops."""
        if self.session.stopped.wait(seconds):
            raise ReaderStopped

    def reset_backoff(self) -> None:
        self._backoff = Backoff()

    def discard_records(self) -> None:
        """Delete this reader's records, and mark its kind as never listed."""
        self.update_state(cursor="", listed_at=None)
        self.enqueue_update(retained_uids=())

    def handle_error(self, error: ClusterError) -> None:
        self.update_state(error_count=self.watch_state.error_count + 1)
        if error.status == 403:
            if self.watch_state.state != "forbidden":
                self._forbidden_at = self.session.clock.get_time()
            self.update_state(state="forbidden", problem=str(error), rbac_rule=self._rbac_rule)
            if self.session.clock.get_time() - self._forbidden_at > FORBIDDEN_EXPIRY_SECONDS:
                self.discard_records()
        elif self._backoff.failure_count:
            self.update_state(state="failing", problem=str(error), rbac_rule="")
        else:  # a single failure, such as a dropped connection, is not reported as a problem
            self.mark_syncing()
        self.enqueue_update()

    def _attempt_read(self) -> None:
        try:
            self.session.verify_cluster_identity()
            self.read_resource()
            return
        except ReaderStopped:
            raise
        except ClusterError as cluster_error:
            error = cluster_error
        except Exception as unexpected_error:
            logger.exception("Reading %s failed.", self.watch_state.kind)
            connection.close()
            error = ClusterError(f"kueueui failed with {type(unexpected_error).__name__}. Its log has the traceback.")
        self.handle_error(error)
        self.sleep_unless_stopped(self._backoff.get_next_delay(min_delay=error.retry_after))


def format_rbac_rule(group: str, resource: str, *verbs: str) -> str:
    return f'- apiGroups: ["{group}"]\n  resources: [{resource}]\n  verbs: [{", ".join(verbs)}]'
