"""Times a command to its first answer and to its end, on a cluster whose ClusterQueues report their totals."""

import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from bench.generate import build_cluster_queue
from bench.manifests import format_quantity
from bench.plan import Plan
from tests.harness import Cluster

_FIRST_ANSWER_MARKER = ", so far: "


class CommandTimes(NamedTuple):
    first_answer: float | None  # None if the command gave only its full answer
    end: float


def build_queue_totals(plan: Plan) -> dict[str, dict]:
    """Return the totals that Kueue would write to each ClusterQueue's status, by name."""
    pending_counts = Counter(job.queue.name for job in plan.jobs if job.state in ("pending", "too-big"))
    usage: dict[str, dict[str, Counter]] = defaultdict(lambda: defaultdict(Counter))  # by queue, then by flavor
    for job in plan.jobs:
        if job.state == "running":
            usage[job.queue.name][job.flavor].update(job.total_requests)
    totals = {}
    for queue in plan.queues:
        reservations = [
            {"name": flavor, "resources": [{"name": name, "total": format_quantity(name, used[name])} for name in used]}
            for flavor, used in usage[queue.name].items()
        ]
        totals[queue.name] = {"flavorsReservation": reservations, "pendingWorkloads": pending_counts[queue.name]}
    return totals


def write_queue_totals(cluster: Cluster, plan: Plan) -> None:
    """Only the commands read the totals, so the generated cluster has none."""
    totals = build_queue_totals(plan)
    for queue in plan.queues:
        cluster.set_status(build_cluster_queue(plan, queue, plan.now), totals[queue.name])


def measure_answers(command: list, environment: dict[str, str]) -> CommandTimes:
    first_answer_seconds, errors = None, []
    with tempfile.TemporaryFile() as output:
        start_time = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                errors.append(line)
                if first_answer_seconds is None and _FIRST_ANSWER_MARKER in line:
                    first_answer_seconds = time.perf_counter() - start_time
        if process.returncode and not output.tell():  # an answer can have any exit status
            raise RuntimeError(f"{command} exited with {process.returncode}: {''.join(errors)}")
        return CommandTimes(first_answer_seconds, time.perf_counter() - start_time)
