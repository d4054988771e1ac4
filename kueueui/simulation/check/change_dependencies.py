"""Determines which jobs and cohort trees a set of changed objects can affect, so that the rest is never read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.rules.queue_resolution import list_flavor_names
from kueueui.records.base import Record
from kueueui.records.cluster_config import KueueConfig, PriorityClass
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queues import ClusterQueue, Cohort, LocalQueue, ResourceFlavor
from kueueui.scheduler.resource_node import get_cohort_path, group_by_cohort_tree
from kueueui.simulation.check.config_manifests import has_same_spec
from kueueui.simulation.check.defaulting import is_submission

_NAMESPACED_KINDS = frozenset({"LocalQueue", "LimitRange", "ResourceQuota"})
# A change of any other kind, such as Kueue's ConfigMap or a Node, can affect every job.
_TRACKED_KINDS = _NAMESPACED_KINDS | {
    *("AdmissionCheck", "ClusterQueue", "Cohort", "Namespace", "ResourceFlavor", "Topology"),
    *(POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND),
}


class ChangeDependencies:
    def __init__(self, config_records: Sequence[Record], changed: Sequence[Record]) -> None:
        """`config_records` are the objects before the change. A terminating record of `changed` is deleted."""
        changed = [record for record in changed if not is_submission(record)]
        names: dict[str, set[str]] = defaultdict(set)  # by kind
        for record in changed:
            names[record.kind].add(record.name)
        replaced = [record for record in config_records if record.name in names.get(record.kind, ())]
        previous = {(record.kind, record.namespace, record.name): record for record in replaced}
        self.affects_all_queues = any(map(_affects_all_queues, (*changed, *replaced)))
        self.class_names = names[POD_PRIORITY_CLASS_KIND] | names[WORKLOAD_PRIORITY_CLASS_KIND]
        self._workload_class_names = names[WORKLOAD_PRIORITY_CLASS_KIND]
        self.namespaces = names["Namespace"] | {item.namespace for item in changed if item.kind in _NAMESPACED_KINDS}
        # The LocalQueues that keep their ClusterQueue, and so can only stop or resume their jobs.
        self.edited_local_queues: set[tuple[str, str]] = set()
        self._local_queues: set[tuple[str, str]] = set()  # the others
        self._affects_all_jobs = False
        for record in changed:
            old = previous.get((record.kind, record.namespace, record.name))
            if isinstance(record, LocalQueue):
                keeps_target = isinstance(old, LocalQueue) and old.cluster_queue == record.cluster_queue
                keys = self.edited_local_queues if keeps_target and not record.terminating else self._local_queues
                keys.add((record.namespace, record.name))
            elif _affects_all_queues(record) or (old and _affects_all_queues(old)):
                self._affects_all_jobs |= not _changes_only_fair_sharing(old, record)
        self._namespaces_with_other_queues = {namespace for namespace, _ in self._local_queues}
        # Those in which every pending job is affected.
        self._changed_namespaces = names["Namespace"] | {
            item.namespace for item in changed if item.kind in _NAMESPACED_KINDS - {"LocalQueue"}
        }
        self._cohort_names = names["Cohort"]
        self._versions = config_records, [*config_records, *changed]  # a later record overrides an earlier one

        records = self._versions[1]
        flavors = (record for record in records if isinstance(record, ResourceFlavor))
        flavor_names = names["ResourceFlavor"] | {item.name for item in flavors if item.topology in names["Topology"]}
        # The ClusterQueues that refer to a changed ResourceFlavor, Topology or AdmissionCheck.
        self.referring_queue_names = {
            queue.name
            for queue in records
            if isinstance(queue, ClusterQueue)
            and (
                not flavor_names.isdisjoint(list_flavor_names(queue))
                or any(rule.name in names["AdmissionCheck"] for rule in queue.checks)
            )
        }
        self.queue_names = self.referring_queue_names | names["ClusterQueue"]
        if self.affects_all_queues:
            self.queue_names |= {queue.name for queue in records if isinstance(queue, ClusterQueue)}

    def list_affected_jobs(self, diagnoses: Iterable[JobDiagnosis]) -> list[JobDiagnosis]:
        """List the jobs that read a changed object other than through their ClusterQueue."""
        may_affect_jobs = self.affects_all_queues or self.namespaces or self.class_names or self.referring_queue_names
        return list(filter(self._affects_job, diagnoses)) if may_affect_jobs else []

    def _affects_job(self, job: JobDiagnosis) -> bool:
        if job.phase not in ("unqueued", "queued") and not job.has_no_pods:
            return False
        if self._affects_all_jobs or (job.namespace in self.namespaces and self._reads_namespaced_change(job)):
            return True
        if self.affects_all_queues and job.causes:  # it may say that Kueue has not loaded its configuration
            return True
        if job.has_no_pods and job.cluster_queue in self.referring_queue_names:
            return True
        # An existing Workload has its own copy of its class's value.
        return bool(self.class_names) and (
            (job.priority_class in self.class_names and not job.workload)
            or any(cause.culprit and cause.culprit.name in self.class_names for cause in job.causes)
            or any(ref.name in self._workload_class_names for ref in job.other_classes)
        )

    def _reads_namespaced_change(self, job: JobDiagnosis) -> bool:
        """A job reads LocalQueues other than its own only to find a default, or for a cause's remedy or a note."""
        if job.namespace in self._changed_namespaces or (job.namespace, job.local_queue) in self._local_queues:
            return True
        is_only_waiting = job.phase == "queued" and not (job.causes or job.notes)
        return not is_only_waiting and job.namespace in self._namespaces_with_other_queues

    def list_tree_queues(self, namespaces: Collection[str], queue_names: Collection[str]) -> set[str]:
        """Return the ClusterQueues that share quota with an affected one, before or after the change.

        `queue_names`, and the queues that the LocalQueues of `namespaces` point to, also count as affected.
        """
        namespaces = {*namespaces, *self.namespaces}
        local_queues = (record for record in self._versions[1] if isinstance(record, LocalQueue))
        affected = {*queue_names, *self.queue_names}
        affected |= {queue.cluster_queue for queue in local_queues if queue.namespace in namespaces}
        result = set(affected)
        for records in self._versions:
            queues = {record.name: record for record in records if isinstance(record, ClusterQueue)}
            cohorts = {record.name: record for record in records if isinstance(record, Cohort)}
            roots = {f"Cohort/{path[-1]}" for name in self._cohort_names if (path := get_cohort_path(name, cohorts)[0])}
            for tree_name, (members, _) in group_by_cohort_tree(queues.values(), cohorts).items():
                if tree_name in roots or any(queue.name in affected for queue in members):
                    result.update(queue.name for queue in members)
        return result


def _changes_only_fair_sharing(old: Record | None, new: Record) -> bool:
    """Only the scheduler reads these settings."""
    if not (isinstance(old, KueueConfig) and isinstance(new, KueueConfig)) or new.terminating:
        return False
    return has_same_spec(old, new, ignored_fields=("fair_sharing", "preemption_strategies", "admission_fair_sharing"))


def _affects_all_queues(record: Record) -> bool:
    if isinstance(record, PriorityClass):
        # A diagnosis does not name its pods' PriorityClass when the job also has a WorkloadPriorityClass.
        is_pod_class_deleted = record.terminating and record.kind == POD_PRIORITY_CLASS_KIND
        return record.global_default or is_pod_class_deleted
    return record.kind not in _TRACKED_KINDS
