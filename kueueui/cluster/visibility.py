"""Client for Kueue's visibility API, for ClusterQueues whose order depends on Kueue's in-memory usage history."""

from collections.abc import Iterable

import msgspec

from kueueui.cluster.client import Client
from kueueui.cluster.discovery import Discovery, Resource
from kueueui.cluster.errors import ClusterError
from kueueui.records.base import Record
from kueueui.records.queues import ClusterQueue, PendingOrder

GROUP = "visibility.kueue.x-k8s.io"
RESOURCE = "clusterqueues/pendingworkloads"
KIND = "PendingOrder"
MAX_PENDING_WORKLOADS = 100_000  # the API's maximum for `limit`


class _Metadata(msgspec.Struct):
    namespace: str
    name: str


class _PendingWorkload(msgspec.Struct):
    metadata: _Metadata


class _PendingWorkloadsSummary(msgspec.Struct):
    items: list[_PendingWorkload] | None = None


def fetch_pending_orders(client: Client, discovery: Discovery, records: Iterable[Record]) -> list[PendingOrder]:
    """Fetch the order of pending Workloads for each usage-based ClusterQueue in `records`."""
    names = [
        queue.name
        for queue in records
        if isinstance(queue, ClusterQueue)
        and queue.usage_based_order
        and (queue.reported_usage is None or queue.reported_usage.pending)
    ]
    if not names:
        return []
    if not (resource := discovery.find_resource(GROUP, RESOURCE)):
        raise ClusterError("The cluster does not serve Kueue's visibility API, which usage-based queues need.")
    queue_resource = Resource(resource.api_version, "clusterqueues")
    orders = []
    for name in names:
        try:
            summary = client.get_struct(
                f"{queue_resource.build_path(name=name)}/pendingworkloads",
                {"limit": MAX_PENDING_WORKLOADS},
                _PendingWorkloadsSummary,
            )
        except ClusterError as error:
            if error.status == 404:  # the ClusterQueue was deleted after it was listed
                continue
            raise
        workloads = tuple((item.metadata.namespace, item.metadata.name) for item in summary.items or ())
        orders.append(PendingOrder(kind=KIND, name=name, uid=f"{KIND}/{name}", workloads=workloads))
    return orders
