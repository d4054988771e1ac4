"""What would start now in a LocalQueue. docs/capacity.md describes each field. Amounts are in cores, bytes or units."""

from typing import Literal

from kueueui.records.verdict import Ref, ResponseStruct

type OfferMode = Literal["own-quota", "borrowing", "preempting"]


class Gang(ResponseStruct, frozen=True):
    pod_count: int
    pod_size: float
    topology_level: str | None  # the level of which it requires one domain


class Offer(ResponseStruct, frozen=True):
    """The largest jobs that would start by `mode` or by a mode before it. Each is an alternative to the others."""

    mode: OfferMode
    priority: int
    priority_class: Ref | None  # null for a job that names no class
    largest_pod: float
    gangs: tuple[Gang, ...]


class FlavorCapacity(ResponseStruct, frozen=True):
    flavor: str
    resource: str
    node_selector: dict[str, str]  # with tolerations for `taints`, it directs a job to this flavor
    taints: tuple[str, ...]
    requires_topology: bool  # a job needs a topology annotation, unless Kueue implies one
    checks_nodes: bool  # false if the offers rest on quota alone
    available: dict[str, float]  # the quota that is free now in the flavor, by resource, borrowing included
    offers: tuple[Offer, ...]


class QueueCapacity(ResponseStruct, frozen=True):
    namespace: str
    local_queue: str
    cluster_queue: str
    problems: tuple[str, ...] = ()  # why nothing would start
    notes: tuple[str, ...] = ()
    flavors: tuple[FlavorCapacity, ...] = ()
