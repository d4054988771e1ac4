"""Readers for the few objects that are polled by name instead of listed and watched."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from kueueui.cluster import kinds, visibility
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.kueue_config import KueueConfigReader, fetch_object
from kueueui.cluster.reviews import Permission, review_access
from kueueui.mirror.index_keys import USAGE_BASED_ORDER, hash_index_key
from kueueui.mirror.queries import decode_records, get_live_objects
from kueueui.mirror.watch_state import REVIEW_KINDS, WatchState
from kueueui.records.base import Record, Timestamp
from kueueui.sync.mirror.base import MirrorSession, ResourceReader, format_rbac_rule

type QueueLoader = Callable[[], list[Record]]


class Poller(ResourceReader):
    """A reader that calls poll_once() every `interval_seconds`."""

    interval_seconds = 5
    _last_records: Sequence[Record] | None = None

    @abstractmethod
    def poll_once(self) -> None:
        """Fetch the objects, and pass them to report_records()."""

    def read_resource(self) -> None:
        while True:
            self.poll_once()
            self.reset_backoff()
            self.sleep_unless_stopped(self.interval_seconds)

    def discard_records(self) -> None:
        self._last_records = None
        super().discard_records()

    def report_records(
        self, records: Sequence[Record], lease_checked_at: Timestamp | None = None, **state_fields: Any
    ) -> None:
        """Enqueue one poll's complete result. Unchanged `records` are omitted from the update."""
        self.mark_current(**{"listed_at": self.session.clock.get_time(), "received_count": len(records)} | state_fields)
        if records == self._last_records:
            self.enqueue_update(lease_checked_at=lease_checked_at)
        else:
            uids = {record.uid for record in records}
            self.enqueue_update(records, retained_uids=uids, lease_checked_at=lease_checked_at)
            self._last_records = records


class ConfigPoller(Poller):
    """Polls Kueue's ConfigMap."""

    def __init__(self, session: MirrorSession, watch_state: WatchState, config_reader: KueueConfigReader) -> None:
        super().__init__(session, watch_state, format_rbac_rule("", "configmaps", "get"))
        self._config_reader = config_reader

    def poll_once(self) -> None:
        if config := self._config_reader.fetch_config().record:
            self.report_records([config])
        else:
            deployment = self._config_reader.get_deployment()
            problem = f"{deployment.namespace}/{deployment.configmap} was not found"
            self.report_records([], state="unread", listed_at=None, problem=problem)


class InstallationPoller(Poller):
    """Polls the version and feature gates of Kueue's Deployment."""

    def __init__(self, session: MirrorSession, watch_state: WatchState, config_reader: KueueConfigReader) -> None:
        super().__init__(session, watch_state, format_rbac_rule("apps", "deployments", "list"))
        self._config_reader = config_reader
        self.update_state(optional=True)

    def poll_once(self) -> None:
        installation = self._config_reader.fetch_installation()
        self.report_records([installation] if installation else [])


class LeasePoller(Poller):
    """Polls Kueue's leader election Lease. A stalled watch would be indistinguishable from an unrenewed Lease."""

    def __init__(self, session: MirrorSession, watch_state: WatchState, config_reader: KueueConfigReader) -> None:
        super().__init__(session, watch_state, format_rbac_rule("coordination.k8s.io", "leases", "get"))
        self._config_reader = config_reader

    def poll_once(self) -> None:
        result = self._config_reader.fetch_lease()
        self.report_records([result.record] if result.record else [], lease_checked_at=result.fetched_at)


class NamespacePoller(Poller):
    """Polls one Namespace. A RoleBinding can grant `get` on its Namespace, but not `list` or `watch`."""

    def __init__(self, session: MirrorSession, watch_state: WatchState) -> None:
        super().__init__(session, watch_state, format_rbac_rule("", "namespaces", "get"))

    def poll_once(self) -> None:
        name = self.watch_state.namespace
        if namespace := fetch_object(self.session.client, kinds.get_kind("Namespace"), "v1", "", name).record:
            self.report_records([namespace])
        else:
            self.report_records([], problem=f'There is no namespace "{name}".')


class ReviewPermissionPoller(Poller):
    """Polls whether the dashboard may create one of REVIEW_KINDS. If not, only the operator can use it."""

    interval_seconds = 30

    def __init__(self, session: MirrorSession, watch_state: WatchState) -> None:
        group, resource = REVIEW_KINDS[watch_state.kind], f"{watch_state.kind.lower()}s"
        super().__init__(session, watch_state, format_rbac_rule(group, resource, "create"))
        self._permission = Permission("create", group, resource)
        self.update_state(optional=True)

    def poll_once(self) -> None:
        if not review_access(self.session.client, None, self._permission):
            raise ClusterError(f"The dashboard may not create {self._permission.resource}.", 403)
        self.report_records([])


def load_usage_based_queues() -> list[Record]:
    return decode_records(get_live_objects().filter(kind="ClusterQueue", index_key=hash_index_key(USAGE_BASED_ORDER)))


class PendingOrderPoller(Poller):
    """Polls Kueue's visibility API for the pending order of ClusterQueues with usage-based admission."""

    def __init__(self, session: MirrorSession, watch_state: WatchState, load_queues: QueueLoader) -> None:
        super().__init__(session, watch_state, format_rbac_rule(visibility.GROUP, visibility.RESOURCE, "get"))
        self._load_queues = load_queues
        self.update_state(optional=True)

    def poll_once(self) -> None:
        orders = visibility.fetch_pending_orders(self.session.client, self.session.discovery, self._load_queues())
        self.report_records(orders)

    def handle_error(self, error: ClusterError) -> None:
        self.discard_records()  # a stale order is worse than an unknown one
        super().handle_error(error)
