"""The nodes of a flavor, with the jobs on them. Only the jobs in a scope are named."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec

from kueueui.diagnosis.queues.scheduler_snapshot import restore_scheduler_config
from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.mirror.queries import find_record, iter_pod_bodies, load_records, load_records_by_uid
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import Node
from kueueui.records.queue_state import SharedState
from kueueui.records.queues import ResourceFlavor, Topology
from kueueui.records.verdict import Ref
from kueueui.simulation.capacity import node_map
from kueueui.simulation.capacity.node_loads import (
    DAEMON_PODS_KEY,
    HolderFields,
    NodeLoad,
    PodFields,
    compute_node_loads,
)
from kueueui.verdicts.models import Job
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from kueueui.verdicts.store.queue_state import load_shared_state
from kueueui.verdicts.store.serialization import decode_diagnosis_json, sanitize_text

_decode_holder_fields = msgspec.json.Decoder(HolderFields).decode
_decode_pod_fields = msgspec.json.Decoder(PodFields).decode


class Occupant(NamedTuple):
    job: Ref | None  # None for another tenant's job, and for pods outside Kueue
    amount: float  # in whole units
    is_job: bool
    is_indefinite: bool


def list_flavors(scope: Scope) -> list[ResourceFlavor]:
    """List the flavors whose whole map `scope` may see."""
    records = load_records(kinds=["ResourceFlavor"]) if scope.is_cluster_wide else ()
    return sorted((record for record in records if isinstance(record, ResourceFlavor)), key=lambda item: item.name)


def find_flavor(name: str) -> ResourceFlavor | None:
    record = find_record("ResourceFlavor", "", sanitize_text(name))
    return record if isinstance(record, ResourceFlavor) else None


def _load_pods(node_names: Iterable[str]) -> list[PodFields]:
    return list(map(_decode_pod_fields, iter_pod_bodies(node_names)))


class NodeUsage:
    """The nodes and the jobs of all tenants on them. Use one per request: the readers of several flavors share it."""

    def __init__(self) -> None:
        self._holder_bodies: dict[str, str] = {}  # each JobDiagnosis as JSON, by its key

    @cached_property
    def nodes(self) -> list[Node]:
        return [record for record in load_records(kinds=["Node"]) if isinstance(record, Node)]

    @cached_property
    def shared_state(self) -> SharedState:
        return load_shared_state()

    @cached_property
    def has_assignments(self) -> bool:
        return any(flavor.topology for flavor in list_flavors(ALL_NAMESPACES))

    @cached_property
    def _all_holders(self) -> list[HolderFields]:
        return self._load_holders()

    def compute_loads_by_job(self, nodes: Mapping[str, Node]) -> dict[str, NodeLoad]:
        pods = _load_pods(nodes)
        holders = self._all_holders if self.has_assignments else self._load_pod_holders(pods)
        return compute_node_loads(nodes.values(), pods, holders, load_records_by_uid)

    def find_holder(self, key: str) -> JobDiagnosis | None:
        """Return the job with `key`, which is from a load's `usage_by_job`. It is not redacted."""
        return decode_diagnosis_json(body) if (body := self._holder_bodies.get(key)) else None

    def load_indefinite_candidates(self) -> dict[str, JobDiagnosis]:
        """Return, by key, a superset of the holders that may never end. They are not redacted."""
        keys = (holder.key for holder in self._all_holders if holder.may_be_indefinite)
        return {key: decode_diagnosis_json(self._holder_bodies[key]) for key in keys}

    def _load_pod_holders(self, pods: Sequence[PodFields]) -> list[HolderFields]:
        """Load the holders that own `pods` directly, and all holders in the namespaces of the other pods."""
        holders = self._load_holders(name__in={pod.owners[0].name for pod in pods if pod.owners})
        uids = {holder.uid for holder in holders}
        namespaces = {pod.namespace for pod in pods if not (pod.owners and pod.owners[0].uid in uids)}
        return holders + self._load_holders(namespace__in=namespaces - {""})

    def _load_holders(self, **lookup: set[str]) -> list[HolderFields]:
        bodies = list(Job.objects.filter(phase="reserved", **lookup).values_list("diagnosis", flat=True))
        holders = list(map(_decode_holder_fields, bodies))
        self._holder_bodies |= {holder.key: body for holder, body in zip(holders, bodies, strict=True)}
        return holders


class NodeMapReader:
    """Without a cluster-wide `scope`, show only the nodes of `find_closest_domain` for a job in that scope."""

    def __init__(self, scope: Scope, flavor: ResourceFlavor, usage: NodeUsage) -> None:
        self._scope, self.flavor, self._usage = scope, flavor, usage
        topology = find_record("Topology", "", flavor.topology) if flavor.topology else None
        self._topology_levels = topology.levels if isinstance(topology, Topology) else ()
        node_labels = set(flavor.node_labels)
        selected = {node.name: node for node in usage.nodes if node.labels.items() >= node_labels}
        self._loads_by_job: dict[str, NodeLoad] = {}  # by node name, for the nodes whose occupants are loaded
        # A job with a topology assignment counts instead of its pods, so the totals then depend on each pod's job.
        if usage.has_assignments:
            self.load_occupants(selected.values())
        loads = self._loads_by_job or compute_node_loads(selected.values(), _load_pods(selected), (), lambda uids: ())
        self._loads = list(loads.values())
        quotas = (quota for state in usage.shared_state.queues.values() for quota in state.quotas)
        quota_resources = {quota.flavor_resource[1] for quota in quotas if quota.flavor_resource[0] == flavor.name}
        self.resource = node_map.select_resource(self._loads, quota_resources)
        self.levels = node_map.list_map_levels(self._topology_levels, self._loads)

    def build_root(self, node_names: Container[str] | None = None) -> node_map.Domain:
        """Build the tree of all nodes, or of those with `node_names`."""
        loads = (load for load in self._loads if node_names is None or load.node.name in node_names)
        return node_map.build_domain_tree(loads, self.levels, self.resource)

    def find_closest_domain(self, job: JobDiagnosis) -> node_map.ClosestDomain | None:
        """Return the closest domain for the first pod set of `job` that cannot be placed now, or else for its first."""
        features = restore_scheduler_config(self._usage.shared_state.cluster).features
        groups = job.workload_request.groups if job.workload_request and self._scope.can_see(job.namespace) else ()
        holders = self._usage.load_indefinite_candidates()
        domains = (
            node_map.find_closest_domain(group, self.flavor, self._topology_levels, self._loads, holders, features)
            for group in groups
            if self.flavor.name in group.flavors
        )
        return min(filter(None, domains), key=lambda item: item.fitting_count == item.pod_count, default=None)

    def load_occupants(self, nodes: Iterable[Node]) -> None:
        """Find the job of each pod on those of `nodes` that are not loaded yet."""
        if new_nodes := {node.name: node for node in nodes if node.name not in self._loads_by_job}:
            self._loads_by_job |= self._usage.compute_loads_by_job(new_nodes)

    def list_occupants(self, nodes: Sequence[Node]) -> list[Occupant]:
        """List what runs on `nodes`, except daemon pods, by descending use of `resource`."""
        amounts: Counter[str] = Counter()
        self.load_occupants(nodes)
        for node in nodes:
            usage_by_job = self._loads_by_job[node.name].usage_by_job
            amounts.update({key: usage.get(self.resource, 0) for key, usage in usage_by_job.items()})
        del amounts[DAEMON_PODS_KEY]
        occupants = []
        for key, amount in amounts.most_common():
            if holder := self._usage.find_holder(key):
                ref = holder.ref if self._scope.can_see(holder.namespace) else None
                occupants.append(Occupant(ref, amount / 1000, True, build_job_summary(holder).is_indefinite))
            elif amount:
                occupants.append(Occupant(None, amount / 1000, False, False))
        return occupants
