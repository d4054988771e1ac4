"""The queues, namespaces, nodes and jobs of a generated cluster, derived deterministically from a seed.

All sizes are proportional to the job count. 50,000 jobs give 2,000 namespaces, 500 ClusterQueues and one job with
5,000 pods.
"""

import random
import uuid
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

SHAPES = {
    "wide": "a namespace per 25 jobs and a ClusterQueue per 100, in cohort trees of depth 5",
    "long-queue": "one queue holds half of all jobs",
    "varied": "almost every job has distinct resource requests",
    "big-job": "one job has a pod for every 10 jobs",
    "mixed": "all of the above",
    "hard": "mixed, with fair sharing, preemption in every queue, and gangs on a Topology with a node per 10 jobs",
}
FLAVORS = ("a100", "h100")
PRIORITIES = {"low": 10, "normal": 100, "high": 1000}
GPU = "nvidia.com/gpu"
BLOCK_LABEL, RACK_LABEL, HOSTNAME_LABEL = "example.com/block", "example.com/rack", "kubernetes.io/hostname"
NODE_CAPACITY = Counter(
    {"cpu": 96_000, "memory": 768 * 1024, GPU: 8, "pods": 110}
)  # millicores and MiB, as in Job.requests

_STATE_WEIGHTS = {
    "pending": 76,
    "running": 10,
    "finished": 9,
    "class-missing": 2,
    "queue-missing": 1,
    "too-big": 1,
    "deactivated": 1,
}
_TASKS = ("train", "eval", "embed", "tune", "distil", "score", "index", "sweep")
_MODELS = ("vit", "bert", "llama", "whisper", "gnn", "unet", "clip", "t5")
_DAY_SECONDS = 86_400
_NODES_PER_RACK = 16
_RACKS_PER_BLOCK = 8


@dataclass
class Queue:
    name: str
    cohort: str
    strict_fifo: bool
    allows_preemption: bool
    quota: dict[str, Counter] = field(default_factory=dict)


@dataclass
class Job:
    name: str
    uid: str
    namespace: str
    queue: Queue
    state: str
    priority_class: str
    pod_count: int
    requests: dict[str, int]  # per pod
    flavor: str
    created_at: int
    started_at: int
    finished_at: int
    has_topology: bool  # the flavors have a Topology
    is_gang: bool  # the pods require one rack
    nodes: list[str] = field(default_factory=list)  # one node name per running pod

    @property
    def total_requests(self) -> dict[str, int]:
        return {resource: amount * self.pod_count for resource, amount in self.requests.items()}


class Plan:
    """A saturated cluster: running jobs use all quota of each cohort, so that no pending job fits."""

    def __init__(self, job_count: int, shape: str = "mixed", seed: int = 1, now: int = 1_800_000_000) -> None:
        self.now, self._random = now, random.Random(seed)
        self._shapes = set(SHAPES) if shape in ("mixed", "hard") else {shape}
        self.is_hard = shape == "hard"
        is_wide = "wide" in self._shapes
        self.queues = [
            Queue(
                f"pool-{index}",
                f"cohort-0-{index // 4}",
                strict_fifo=index % 5 == 4,
                allows_preemption=self.is_hard or index % 3 == 2,
            )
            for index in range(max(2, job_count // (100 if is_wide else 2500)))
        ]
        self.namespaces = {
            f"team-{index}": self.queues[index % len(self.queues)]
            for index in range(max(2, job_count // (25 if is_wide else 1000)))
        }
        self.cohort_parents = self._build_cohort_parents(depth=5 if is_wide else 2)
        namespace_names = list(self.namespaces)
        self.jobs = [self._generate_job(index, self._choose_namespace(namespace_names)) for index in range(job_count)]
        if "big-job" in self._shapes:
            big_job = self.jobs[0]
            big_job.state, big_job.pod_count, big_job.requests = (
                "running",
                max(1, job_count // 10),
                {"cpu": 1000, "memory": 2048},
            )
        self.nodes: dict[str, str] = {}  # the flavor of each node, by node name
        if self.is_hard:
            self._spread_running_pods(node_count=job_count // 10)
        else:
            self._pack_running_pods()
        self.assign_quota(self._iter_running_jobs())

    def _build_cohort_parents(self, depth: int) -> dict[str, str]:
        cohort_parents, width = {}, (len(self.queues) + 3) // 4
        for level in range(depth):
            for index in range(width):
                cohort_parents[f"cohort-{level}-{index}"] = (
                    f"cohort-{level + 1}-{index // 3}" if level < depth - 1 else ""
                )
            width = (width + 2) // 3
        return cohort_parents

    def _choose_namespace(self, namespace_names: list[str]) -> str:
        if "long-queue" in self._shapes and self._random.random() < 0.5:
            return self._random.choice(namespace_names[:: len(self.queues)])
        return self._random.choice(namespace_names)

    def _generate_job(self, index: int, namespace: str) -> Job:
        generator = self._random
        queue = self.namespaces[namespace]
        [state] = generator.choices(list(_STATE_WEIGHTS), list(_STATE_WEIGHTS.values()))
        gpu_count = generator.choice((0, 1, 1, 1, 2, 4))
        if "varied" in self._shapes:
            requests = {"cpu": generator.randrange(500, 12_000, 50), "memory": generator.randrange(1024, 65_536, 128)}
        else:
            requests = {"cpu": 4000 * (gpu_count or 1), "memory": 16_384 * (gpu_count or 1)}
        is_gang = self.is_hard and state == "pending" and generator.random() < 0.2
        if is_gang:
            gpu_count = NODE_CAPACITY[GPU]
        if state == "too-big":
            gpu_count = 1_000_000
        priority_class = generator.choice(("low", "normal", "normal", "normal", "high"))
        if (
            queue.allows_preemption and state == "running"
        ):  # Kueue would already have preempted running jobs of lower priority
            priority_class = "high"
        created_at = self.now - generator.randrange(60, 2 * _DAY_SECONDS)
        started_at, finished_at = sorted(generator.randrange(created_at, self.now) for _ in range(2))
        return Job(
            name=f"{generator.choice(_TASKS)}-{generator.choice(_MODELS)}-{index}",
            uid=str(uuid.UUID(int=generator.getrandbits(128), version=4)),
            namespace=namespace,
            queue=queue,
            state=state,
            priority_class=priority_class,
            pod_count=generator.choice((2, 4, 8) if is_gang else (1, 1, 1, 1, 1, 1, 2, 4)),
            requests=requests | ({GPU: gpu_count} if gpu_count else {}),
            flavor=generator.choice(FLAVORS),
            created_at=created_at,
            started_at=started_at,
            finished_at=finished_at,
            has_topology=self.is_hard,
            is_gang=is_gang,
        )

    def get_topology_labels(self, node: str) -> dict[str, str]:
        flavor, _, number = node.partition("-")
        rack = int(number) // _NODES_PER_RACK
        return {BLOCK_LABEL: f"{flavor}-b{rack // _RACKS_PER_BLOCK}", RACK_LABEL: f"{flavor}-r{rack}"}

    def _iter_running_jobs(self) -> Iterator[Job]:
        return (job for job in self.jobs if job.state == "running")

    def _spread_running_pods(self, node_count: int) -> None:
        """Place pods on the nodes in rotation, which fragments the free GPUs."""
        free = {flavor: deque() for flavor in FLAVORS}
        for number in range(node_count // len(FLAVORS)):
            for flavor in FLAVORS:
                self.nodes[f"{flavor}-{number}"] = flavor
                free[flavor].append((f"{flavor}-{number}", NODE_CAPACITY.copy()))
        for job in self._iter_running_jobs():
            pod_requests, nodes = Counter(job.requests | {"pods": 1}), free[job.flavor]
            for _ in range(job.pod_count):
                index = next(index for index, (_, capacity) in enumerate(nodes) if pod_requests <= capacity)
                node, capacity = nodes[index]
                capacity.subtract(pod_requests)
                nodes.rotate(-index - 1)
                job.nodes.append(node)

    def _pack_running_pods(self) -> None:
        current_nodes = dict.fromkeys(FLAVORS, ("", Counter()))
        for job in self._iter_running_jobs():
            pod_requests = Counter(job.requests | {"pods": 1})
            for _ in range(job.pod_count):
                node, free = current_nodes[job.flavor]
                if not pod_requests <= free:
                    node, free = f"{job.flavor}-{len(self.nodes)}", NODE_CAPACITY
                    self.nodes[node] = job.flavor
                current_nodes[job.flavor] = node, free - pod_requests
                job.nodes.append(node)

    def assign_quota(self, holders: Iterable[Job]) -> None:
        """Set each queue's quota to its usage, then move a quarter of each even-indexed queue's quota to the next."""
        usage = {queue.name: {flavor: Counter() for flavor in FLAVORS} for queue in self.queues}
        for job in holders:
            usage[job.queue.name][job.flavor].update(job.total_requests)
        for queue in self.queues:
            queue.quota = {flavor: used.copy() for flavor, used in usage[queue.name].items()}
        for borrower, lender in zip(self.queues[::2], self.queues[1::2], strict=False):
            for flavor, used in usage[borrower.name].items():
                borrowed = {resource: amount // 4 for resource, amount in used.items()}
                borrower.quota[flavor].subtract(borrowed)
                lender.quota[flavor].update(borrowed)
