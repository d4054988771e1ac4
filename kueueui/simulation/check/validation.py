"""Rejects input that a check cannot answer, or that is too large to simulate."""

from collections import Counter
from collections.abc import Sequence

from kueueui.records.base import Record
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue, Cohort
from kueueui.simulation.check.defaulting import count_queued_objects

MAX_JOBS = 1000
MAX_POD_SETS_PER_JOB = 100  # several times Kueue's own limit, which is reported as a cause
MAX_CONTAINERS = 5000
MAX_QUOTAS = 20_000


class InvalidCheck(ValueError):
    """The message is a lower-case clause."""


def validate_manifests(manifests: Sequence[Record]) -> None:
    named = (manifest for manifest in manifests if manifest.name != getattr(manifest, "generate_name", ""))
    for (kind, namespace, name), count in Counter((item.kind, item.namespace, item.name) for item in named).items():
        if count > 1:
            location = f' in the namespace "{namespace}"' if namespace else ""
            raise InvalidCheck(f'the {kind} "{name}"{location} is given {count} times')
    job_count = container_count = quota_count = 0
    for manifest in manifests:
        if isinstance(manifest, Job | Workload) and len(manifest.pod_sets) > MAX_POD_SETS_PER_JOB:
            raise InvalidCheck(
                f'the {manifest.kind} "{manifest.name}" has {len(manifest.pod_sets):,} pod sets, '
                f"and at most {MAX_POD_SETS_PER_JOB} can be checked"
            )
        if isinstance(manifest, Job | Pod | Workload):
            specs = [manifest.spec] if isinstance(manifest, Pod) else [pod_set.spec for pod_set in manifest.pod_sets]
            object_count = count_queued_objects(manifest)
            job_count += object_count
            container_count += object_count * sum(max(1, len(spec.containers + spec.init_containers)) for spec in specs)
        elif isinstance(manifest, ClusterQueue | Cohort):
            quota_count += sum(len(flavor.quotas) for group in manifest.groups for flavor in group.flavors)
        elif manifest.kind == "Namespace" and manifest.terminating:
            raise InvalidCheck(f'the deletion of the Namespace "{manifest.name}" cannot be simulated')
    for noun, count, limit in (
        ("jobs", job_count, MAX_JOBS),
        ("containers", container_count, MAX_CONTAINERS),
        ("resource quotas", quota_count, MAX_QUOTAS),
    ):
        if count > limit:
            raise InvalidCheck(f"the input has {count:,} {noun}, and at most {limit:,} can be checked at once")
