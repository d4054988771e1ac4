"""Mirrors one kind with a paginated list followed by watches, like client-go's Reflector.

The resourceVersion cursor is stored with the rows, so a restart resumes the watch instead of relisting. A relist
happens when the cursor has expired (410), when the served API version changes, and periodically.

After an etcd restore, the server reuses resourceVersions for other changes, so a cursor alone proves nothing. After any
interruption the watch therefore starts just before its last event, and continues only if the server replays that event.
"""

import math
import random
import time
from contextlib import suppress

import urllib3
from django.conf import settings

from kueueui.cluster.discovery import Discovery, Resource, require_ready
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.kinds import Kind
from kueueui.cluster.kueue_config import fetch_object
from kueueui.cluster.normalize import normalize_object
from kueueui.cluster.pager import fetch_resource_version, list_pages
from kueueui.cluster.watch import GRACE_SECONDS, WatchEvent, watch_resource
from kueueui.mirror.watch_state import WatchState
from kueueui.records.base import Record
from kueueui.sync.mirror.base import MirrorSession, ResourceReader, format_rbac_rule

CRD_POLL_SECONDS = 5  # interval between discovery requests for a kind that is not served
RELIST_SECONDS = 12 * 3600  # a periodic relist repairs any change that the API server's watch cache has lost
BACKLOG_EVENT_COUNT = 500  # a one-second watch with fewer events than this has caught up


class _HistoryMismatchError(Exception):
    """The server did not replay the last event that was received from it."""


class Reflector(ResourceReader):
    def __init__(self, session: MirrorSession, watch_state: WatchState, kind: Kind) -> None:
        super().__init__(session, watch_state, format_rbac_rule(kind.group, kind.plural, "get", "list", "watch"))
        self._kind = kind
        self._relist_interval = RELIST_SECONDS * random.uniform(1, 1.5)
        self._response: urllib3.BaseHTTPResponse | None = None  # of the latest watch
        session.reference_barrier.watches[watch_state.kind, watch_state.namespace] = self

    def read_resource(self) -> None:
        while (resource := self._discover_resource()) is None:
            self._mark_absent()
            self.sleep_unless_stopped(CRD_POLL_SECONDS)
        path = resource.build_path(self.watch_state.namespace)
        if resource.api_version != self.watch_state.api_version:
            self._list_objects(path, resource.api_version)
        elif not self._try_resume_watch(path):
            self._list_objects(path, resource.api_version, self._try_replay_backlog(path))
        while not self._is_relist_due():
            timeout = math.ceil(settings.KUEUEUI_WATCH_SECONDS * random.uniform(0.8, 1))
            deadline = time.monotonic() + timeout
            self._watch_objects(path, timeout)
            if not -1 < time.monotonic() - deadline < GRACE_SECONDS:
                return  # the server shut down or this thread was suspended, so the next watch must verify the history

    def fetch_exists(self, namespace: str, name: str) -> bool:
        """Return whether the API server has the object. False if the request fails or this kind is failing."""
        watch = self.watch_state
        if watch.state in ("current", "syncing") and watch.api_version:
            with suppress(ClusterError):
                return bool(fetch_object(self.session.client, self._kind, watch.api_version, namespace, name).record)
        return False

    def abort_watch(self) -> None:
        """Make the running watch fail, so that it reconnects. Safe to call from any thread."""
        if response := self._response:
            with suppress(OSError, RuntimeError, ValueError):  # the response is already closed
                response.shutdown()

    def handle_error(self, error: ClusterError) -> None:
        if error.status == 410:
            self.update_state(cursor="")
        super().handle_error(error)

    def _discover_resource(self) -> Resource | None:
        group, plural = self._kind.group, self._kind.plural
        resource = self.session.discovery.find_resource(group, plural)
        if resource is None and self.watch_state.api_version:
            # None deletes every stored object of this kind, so confirm it on a ready server, without the cache.
            require_ready(self.session.client)
            return Discovery(self.session.client).find_resource(group, plural)
        return resource

    def _mark_absent(self) -> None:
        self.reset_backoff()
        was_absent = self.watch_state.state == "absent"
        self.mark_current(
            state="absent",
            api_version="",
            cursor="",
            listed_at=self.session.clock.get_time(),
            received_count=0,
            expected_count=0,
        )
        if not was_absent:
            self.enqueue_update(retained_uids=())

    def _is_relist_due(self) -> bool:
        return self.session.clock.get_time() - (self.watch_state.listed_at or 0) > self._relist_interval

    def _try_resume_watch(self, path: str) -> bool:
        """Watch from the stored cursor until there is no backlog. Return False if a list is required instead."""
        last_event = self.watch_state.last_event
        if not last_event or self._is_relist_due() or not self._try_read_backlog(path, last_event):
            return False
        self.mark_current()
        self.enqueue_update()
        return True

    def _try_replay_backlog(self, path: str) -> bool:
        """Read the events since a list that had none after it, and return whether that was possible.

        No event can verify such a cursor, so a list must follow. It would miss the jobs that were deleted meanwhile.
        """
        return self._kind.has_history and not self.watch_state.last_event and self._try_read_backlog(path)

    def _try_read_backlog(self, path: str, last_event: tuple[int, str] | None = None) -> bool:
        if not (cursor := self.watch_state.cursor):
            return False
        # After an etcd restore, a watch from a resourceVersion ahead of the server's would block without an error.
        server_version = fetch_resource_version(self.session.client, path)
        if cursor.isdecimal() and server_version.isdecimal() and int(server_version) < int(cursor):
            return False
        try:
            event_count = self._watch_objects(path, timeout=1, expected_event=last_event)
            while event_count >= BACKLOG_EVENT_COUNT:
                event_count = self._watch_objects(path, timeout=1)
        except _HistoryMismatchError:
            return False
        except ClusterError as error:
            if error.status == 410:
                return False
            raise
        return True

    def _list_objects(self, path: str, api_version: str, has_read_backlog: bool = False) -> None:
        started_at = self.session.clock.get_time()
        listed_uids: set[str] = set()
        self.mark_syncing()
        self.update_state(api_version=api_version, cursor="", last_event=None, received_count=0, expected_count=None)
        for page in list_pages(self.session.client, path):
            records = [record for item in page.items if (record := normalize_object(self._kind, item, api_version))]
            listed_uids.update(record.uid for record in records)
            received_count = self.watch_state.received_count + len(page.items)
            self.update_state(
                received_count=received_count, expected_count=received_count + (page.remaining_count or 0)
            )
            if self.watch_state.listed_at is not None:  # the diagnosis waits for each kind's first list anyway
                self.session.reference_barrier.wait_for_references(records)
            self.enqueue_update(records)
        if not has_read_backlog:
            self.update_state(gap_ended_at=started_at)
        self.mark_current(cursor=page.resource_version, listed_at=started_at, current_at=started_at)
        self.enqueue_update(retained_uids=listed_uids)

    def _watch_objects(self, path: str, timeout: int, expected_event: tuple[int, str] | None = None) -> int:
        """Run one watch request of `timeout` seconds, and return its event count.

        With `expected_event`, start just before that event, and raise _HistoryMismatchError unless it arrives first.
        """
        cursor = str(expected_event[0] - 1) if expected_event else self.watch_state.cursor
        started_at = time.monotonic()
        event_count = 0
        for events in watch_resource(self.session.client, path, cursor, timeout, self._set_response):
            if expected_event:
                first_change = next((event for event in events if event.type != "BOOKMARK"), None)
                if first_change is None:
                    continue
                if first_change.compute_identity() != expected_event:
                    raise _HistoryMismatchError
                expected_event = None
            self._enqueue_events(events)
            event_count += len(events)
        if time.monotonic() - started_at < min(timeout, 2) / 2:
            raise ClusterError("The API server closes each watch immediately, before its timeoutSeconds.")
        if expected_event:
            raise _HistoryMismatchError
        self._refresh_current_at()
        self.reset_backoff()
        return event_count

    def _set_response(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response

    def _enqueue_events(self, events: list[WatchEvent]) -> None:
        changes = [event for event in events if event.type != "BOOKMARK"]
        last_events_by_uid = {event.uid: event for event in changes}
        records, deleted_uids = self._normalize_superseded_versions(changes, last_events_by_uid), []
        for event in last_events_by_uid.values():
            record = normalize_object(self._kind, event.raw, self.watch_state.api_version)
            if record:
                records.append(record)
            if record is None or event.type == "DELETED":
                deleted_uids.append(event.uid)
        last_event = changes[-1].compute_identity() if changes else self.watch_state.last_event
        self.update_state(cursor=events[-1].resource_version, last_event=last_event)
        self._refresh_current_at()
        self.session.reference_barrier.wait_for_references(records)
        self.enqueue_update(records, deleted_uids=deleted_uids)

    def _normalize_superseded_versions(
        self, changes: list[WatchEvent], last_events_by_uid: dict[str, WatchEvent]
    ) -> list[Record]:
        """Return the earlier versions of each evicted Workload, since only they show its previous admissions."""
        if self._kind.name != "Workload" or len(changes) == len(last_events_by_uid):
            return []
        uids = {uid for uid, event in last_events_by_uid.items() if b'"Evicted"' in bytes(event.raw)}
        events = (event for event in changes if event.uid in uids and event is not last_events_by_uid[event.uid])
        records = (normalize_object(self._kind, event.raw, self.watch_state.api_version) for event in events)
        return [record for record in records if record]

    def _refresh_current_at(self) -> None:
        if self.watch_state.healthy:
            self.update_state(current_at=self.session.clock.get_time())
