"""Submits job manifests to a Sandbox in order, and renders each job's verdict for the state after all of them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, takewhile

from msgspec.structs import asdict, replace

from kueueui.diagnosis.feasibility import WorkloadShape
from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.diagnosis.render.contention import JobRedactor
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.diagnosis.rules import devices, local_queue, validation, workload_creation
from kueueui.diagnosis.rules.topology import check_unread_nodes
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget, get_label_or_annotation
from kueueui.diagnosis.state.release import build_assumed_release_note
from kueueui.diagnosis.train_jobs import find_runtime
from kueueui.records.base import POD_GROUP_NAME_KEY, QUEUE_LABEL, CreationError
from kueueui.records.check_result import Outlook, Trial
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import MAX_OBJECTS, Cause, Note, Ref, Verdict
from kueueui.scheduler.flavor_assigner import Assignment
from kueueui.scheduler.releases import Feature
from kueueui.simulation.check import messages
from kueueui.simulation.check.creation_errors import (
    build_runtime_missing_cause,
    check_foreign_gates,
    check_namespace,
    iter_invalid_manifest_causes,
    iter_job_pod_causes,
    iter_pod_admission_causes,
    list_applicable_errors,
    reserve_job_pods,
    reserve_object_counts,
    reserve_pod,
)
from kueueui.simulation.check.defaulting import MAX_REPLICAS, DefaultedObject, Defaulter, Submission
from kueueui.simulation.check.node_matching import build_no_matching_node_note
from kueueui.simulation.check.queued_parts import combine_trials, find_decisive_index
from kueueui.simulation.check.quota_ledger import QuotaLedger
from kueueui.simulation.check.sandbox import Sandbox, can_create_workload
from kueueui.simulation.check.scheduler_run import SchedulerRun

logger = logging.getLogger(__name__)
_START_CODES = frozenset({"awaiting-kueue", "pods-starting"})


@dataclass
class _SubmittedJob:
    manifest: Submission  # the pods or groups of one parent share it
    members: list[DefaultedObject] = field(default_factory=list)  # one job, or the pods of a group
    notes: list[Note] = field(default_factory=list)
    key: str = ""
    # What the engine does not report for an existing object, such as errors for which the API server rejects it.
    creation_causes: list[Cause] = field(default_factory=list)

    @property
    def record(self) -> Submission:
        return self.members[0].record

    @property
    def replaces_existing(self) -> bool:
        return any(note.code == "replaces-existing" for note in self.notes)


class JobSubmitter:
    def __init__(
        self, sandbox: Sandbox, is_visible: Callable[[str], bool], can_open_queue: Callable[[str], bool]
    ) -> None:
        self._sandbox, self._engine, self._store = sandbox, sandbox.engine, sandbox.store
        self._is_visible, self._can_open_queue = is_visible, can_open_queue
        self._redactor = JobRedactor(is_visible)
        self.is_complete = True  # as for the SchedulerRun of `submit_jobs`
        self._ledger = QuotaLedger(self._store)
        self._count_causes: dict[int, Cause | None] = {}  # by the id() of each manifest that is in the ledger

    def submit_jobs(self, manifests: Sequence[Submission]) -> list[tuple[str, Trial]]:
        """Return the key and result of each job."""
        engine = self._engine
        jobs = self._expand_manifests(manifests)
        self._delete_replaced_jobs(jobs)
        existing_keys = set(engine.diagnoses)
        self._create_jobs(jobs)
        run = SchedulerRun(self._sandbox, {job.key for job in jobs} - existing_keys)
        for job in (job for job in jobs if job.key):
            run.submit_job(engine.diagnoses[job.key])

        # A job that starts is rendered while it is still pending, which gives its requests and the available quota.
        pending_diagnoses = dict(engine.diagnoses)
        renderer = VerdictRenderer(engine.shared_state, self._is_visible)
        starting_verdicts = {
            job.key: renderer.render_verdict(replace(self._get_diagnosis(job), wait_reasons=WaitReasons()))
            for job in jobs
            if job.key in run.admitted
        }
        run.commit()
        self.is_complete = run.is_complete
        renderer, positions = VerdictRenderer(engine.shared_state, self._is_visible), engine.get_positions()

        def build_trial(job: _SubmittedJob) -> Trial:
            victims = [pending_diagnoses[key] for key in run.victim_keys.get(job.key, ())]
            if verdict := starting_verdicts.get(job.key):
                verdict = self._replace_wait_causes(verdict, job.key, victims)
                diagnosis = pending_diagnoses[job.key]
            else:
                diagnosis = run.attach_wait_reasons(self._get_diagnosis(job))
                verdict = renderer.render_verdict(diagnosis, positions.get(job.key))
            return self._build_trial(job, diagnosis, verdict, run, victims)

        trials = []
        for job in jobs:
            self._sandbox.check_deadline()
            try:
                trials.append((job.key, build_trial(job)))
            except Exception as error:  # A failure on one job must not cost the others their results.
                logger.warning("Could not check the %s %s: %r", job.record.kind, job.record.name, error)
                trials.append((job.key, messages.build_failed_trial(job.record, error)))
        return list(_combine_parts(jobs, trials))

    def _expand_manifests(self, manifests: Sequence[Submission]) -> list[_SubmittedJob]:
        """The pods of a pod group form one job, which is submitted at the index of the group's first pod."""
        defaulter = Defaulter(self._store)
        jobs: dict[tuple[str, str], _SubmittedJob] = {}
        for manifest in manifests:
            for defaulted in defaulter.apply_defaults(manifest):
                record = defaulted.record
                group_name = get_label_or_annotation(record, POD_GROUP_NAME_KEY) if isinstance(record, Pod) else ""
                new_job = _SubmittedJob(manifest, notes=list(_iter_partial_check_notes(manifest)))
                if not isinstance(record, Workload):
                    new_job.notes += filter(
                        None, [workload_creation.build_assumed_integration_note(self._store, record)]
                    )
                jobs.setdefault((record.namespace, group_name or record.uid), new_job).members.append(defaulted)
        return list(jobs.values())

    def _delete_replaced_jobs(self, jobs: Sequence[_SubmittedJob]) -> None:
        names = {member.record.name for job in jobs for member in job.members}
        existing = {job.ref: job for job in self._engine.diagnoses.values() if job.name in names}
        replaced_jobs = []
        for job in jobs:
            for record, *_ in job.members:
                if replaced := existing.pop(Ref(record.kind, record.namespace, record.name), None):
                    replaced_jobs.append(replaced)
                    message = f"A {record.kind} of this name exists. This one is judged as if that had been deleted."
                    job.notes.append(Note("replaces-existing", message))
        self._sandbox.delete_jobs(replaced_jobs)

    def _create_jobs(self, jobs: Sequence[_SubmittedJob]) -> None:
        """Create the jobs and their Workloads, and set the `key` and `creation_causes` of each."""
        sandbox, engine = self._sandbox, self._engine
        records = [member.record for job in jobs for member in job.members]
        sandbox.apply_records(*(record for record in records if not isinstance(record, Workload)))
        # The engine ignores objects that are unrelated to Kueue. An empty queue label forces a diagnosis.
        ignored = [item for item in records if not isinstance(item, Workload) and not engine.find_key(item.uid)]
        sandbox.apply_records(*(replace(item, labels={QUEUE_LABEL: ""} | item.labels) for item in ignored))
        # Consecutive jobs get their Workloads in one batch, which keeps the input order among all Workloads.
        for is_workload, group in groupby(jobs, key=lambda job: isinstance(job.record, Workload)):
            batch = list(group)
            if is_workload:
                sandbox.add_workloads([job.record for job in batch if isinstance(job.record, Workload)])
            for job in batch:
                job.key = engine.find_key(job.record.uid) or ""
                job.creation_causes = list(self._iter_creation_causes(job))
                if not any(cause.code == "manifest-invalid" for cause in job.creation_causes):
                    job.creation_causes += filter(None, [self._reserve_resource_quota(job)])
            queued = (engine.diagnoses[job.key] for job in batch if self._would_be_queued(job))
            sandbox.create_workloads(list(filter(can_create_workload, queued)))
        for job in jobs:  # a Workload changes its key when a job adopts it
            job.key = engine.find_key(job.record.uid) or ""

    def _would_be_queued(self, job: _SubmittedJob) -> bool:
        record = job.record
        is_ignored = isinstance(record, Job) and not workload_creation.is_integration_enabled(self._store, record)
        return bool(job.key) and job.members[0].suspended and not job.creation_causes and not is_ignored

    def _list_errors(self, job: _SubmittedJob) -> list[CreationError]:
        errors = (list_applicable_errors(self._store, member.record, member.suspended) for member in job.members)
        return list(islice(chain.from_iterable(errors), MAX_OBJECTS))

    def _iter_creation_causes(self, job: _SubmittedJob) -> Iterator[Cause]:
        store, record = self._store, job.record
        creation_errors = self._list_errors(job)
        if namespace_cause := check_namespace(store, record.namespace, self._is_visible):
            yield namespace_cause
            reported_by_dry_run = f'namespaces "{record.namespace}" not found', f"namespace {record.namespace} because"
            creation_errors = [
                item for item in creation_errors if not any(text in item.message for text in reported_by_dry_run)
            ]
        if isinstance(record, Workload):
            if not store.coverage.from_file and (errors := list(validation.validate_workload(store, record))):
                yield validation.build_invalid_workload_cause(errors, made_by_kueue=False)
            return
        if creation_errors:
            yield from iter_invalid_manifest_causes(creation_errors)
        elif isinstance(record, Job):
            if (pod_sets := self._engine.get_pod_sets(job.key)) or record.has_cluster_selector:
                yield from iter_job_pod_causes(store, record, pod_sets)
                return
            if record.training and not find_runtime(store, record.namespace, record.training):
                yield build_runtime_missing_cause(store, record.namespace, record.training)
            else:
                yield messages.build_unknown_size_cause(record.kind)
        else:
            yield from iter_pod_admission_causes(store, DiagnosisTarget(job.key, record), record)

    def _reserve_resource_quota(self, job: _SubmittedJob) -> Cause | None:
        """Charge the ResourceQuotas for the objects that exist before admission, and return why one is rejected."""
        manifest = job.manifest
        if job.replaces_existing:  # status.used already counts it
            return None
        if not isinstance(manifest, Pod):
            if id(manifest) not in self._count_causes:
                self._count_causes[id(manifest)] = reserve_object_counts(
                    self._ledger, manifest, job.members[0].suspended
                )
            if cause := self._count_causes[id(manifest)]:
                return cause
        pods = (member.record for member in job.members if isinstance(member.record, Pod))
        causes = (reserve_pod(self._store, self._ledger, pod, not isinstance(manifest, Pod)) for pod in pods)
        return next(filter(None, causes), None)

    def _get_diagnosis(self, job: _SubmittedJob) -> JobDiagnosis:
        diagnosis = self._engine.diagnoses[job.key]
        causes = [self._hide_cluster_queue(cause, diagnosis) for cause in (*job.creation_causes, *diagnosis.causes)]
        diagnosis = replace(diagnosis, causes=tuple(sorted(causes, key=lambda cause: not cause.blocks)))
        return diagnosis if job.members[0].suspended else messages.mark_unmanaged(diagnosis)

    def _hide_cluster_queue(self, cause: Cause, diagnosis: JobDiagnosis) -> Cause:
        """Rebuild `local-queue-missing` if it would confirm that a hidden ClusterQueue has the requested name."""
        name, target = diagnosis.local_queue, self._engine.get_target(diagnosis.key)
        if cause.code != "local-queue-missing" or self._can_open_queue(name):
            return cause
        if target and (queue := self._store.get_object(ClusterQueue, name)):
            self._store.remove_record(queue)
            shape = WorkloadShape(diagnosis.namespace, self._engine.get_pod_sets(diagnosis.key))
            cause = local_queue.build_queue_missing_cause(self._store, target, name, shape)
            self._store.put_record(queue)
        return cause

    def _replace_wait_causes(self, verdict: Verdict, key: str, victims: Sequence[JobDiagnosis]) -> Verdict:
        """Give the verdict of a job that gets quota the causes that remain after its quota reservation."""
        causes = [cause for cause in verdict.causes if cause.code != "awaiting-kueue"]
        causes += [cause for cause in self._engine.diagnoses[key].causes if cause.code == "admission-check-pending"]
        if causes:
            return replace(verdict, causes=tuple(causes))
        return replace(verdict, causes=(messages.build_fits_cause(needs_preemption=bool(victims)),))

    def _build_trial(
        self,
        job: _SubmittedJob,
        diagnosis: JobDiagnosis,
        verdict: Verdict,
        run: SchedulerRun,
        victims: Sequence[JobDiagnosis],
    ) -> Trial:
        if not verdict.causes:  # the job joined a Workload that is already running
            verdict = replace(verdict, state="waiting", causes=(messages.build_fits_cause(),))
        errors, is_rejected = (
            self._list_errors(job),
            any(item.code == "manifest-invalid" for item in job.creation_causes),
        )
        if is_rejected:  # what a job would wait for is irrelevant while it cannot be created
            verdict = replace(verdict, causes=tuple(cause for cause in verdict.causes if cause.blocks))
        assignment, notes = run.admitted.get(job.key), [*verdict.notes, *job.notes]
        pod_sets = self._engine.get_pod_sets(job.key)
        unknown = check_unread_nodes(self._store, assignment.topology_requests) if assignment else None
        if verdict.state != "blocked" and diagnosis.phase == "queued":
            unknown = unknown or devices.check_claim_selectors(self._store, diagnosis.namespace, pod_sets)
        if unknown:
            causes = (*(cause for cause in verdict.causes if cause.code != "awaiting-kueue"), unknown)
            verdict = replace(
                verdict, causes=causes, summary=f"It is not clear whether it would start: {unknown.headline}."
            )
        # A ResourceQuota's status.used still counts the pods of a job that this one preempts or replaces.
        frees_pods = victims or job.replaces_existing
        has_pods = (assignment or diagnosis.phase == "unmanaged") and verdict.state != "blocked"
        if has_pods and isinstance(job.record, Job) and not frees_pods:
            shortage = reserve_job_pods(self._store, self._ledger, job.record, pod_sets)
            if isinstance(shortage, Note):
                notes.append(shortage)
            else:
                verdict = _add_pod_cause(verdict, shortage)
        if not (is_rejected or isinstance(job.record, Workload)):
            verdict = _add_pod_cause(verdict, check_foreign_gates(pod_sets))
        # A preemptor whose victims then preempt it is described by the admission that they were evicted for.
        shown_assignment = assignment or (run.first_assignments.get(job.key) if victims else None)
        if shown_assignment and shown_assignment.pod_reduction:
            notes.append(messages.build_partial_admission_note(diagnosis.pod_count, shown_assignment.pod_reduction))
        rules = self._engine.store.release_rules
        is_defaulted = diagnosis.local_queue == "default" and any(member.defaults for member in job.members)
        if job.key in run.release_dependent_keys or (
            is_defaulted and Feature.LOCAL_QUEUE_DEFAULTING in rules.uncertain_features
        ):
            notes.append(build_assumed_release_note(rules.release))
        if job.key in run.looping_keys:
            notes.append(messages.build_preemption_loop_note())
        elif preemptor_key := run.preemptor_keys.get(job.key):
            preemptor_name = self._redactor.format_name(self._engine.diagnoses[preemptor_key].ref)
            notes.append(messages.build_preempted_note(preemptor_name, is_readmitted=assignment is not None))

        outlook = _get_outlook(verdict, has_started=bool(assignment) or diagnosis.phase in ("reserved", "unmanaged"))
        flavors = _get_flavors_by_pod_set(diagnosis, shown_assignment)
        if outlook == "starts" and not any(note.code == "pod-larger-than-nodes" for note in notes):
            notes += filter(None, [build_no_matching_node_note(self._store, diagnosis.namespace, pod_sets, flavors)])
        victim_names = [self._redactor.format_name_with_usage(build_job_summary(victim)) for victim in victims]
        victim_refs = filter(None, (self._redactor.filter_ref(victim.ref) for victim in victims))
        verdict = replace(
            verdict,
            uid="",
            workload=diagnosis.workload if diagnosis.kind == "Workload" else None,
            summary=messages.format_summary(verdict, outlook, flavors, victim_names),
            causes=tuple(messages.rewrite_remedies(cause, diagnosis) for cause in verdict.causes),
            notes=tuple(dict.fromkeys(notes)),
            created_at=None,
        )
        fields = asdict(verdict)
        fields["preempts"] = tuple(islice(victim_refs, MAX_OBJECTS))
        return Trial(
            **fields,
            outlook=outlook,
            flavors=flavors,
            defaults=tuple(dict.fromkeys(message for member in job.members for message in member.defaults)),
            error_line=errors[0].line if errors else None,
            ahead=() if assignment else self._list_jobs_ahead(diagnosis),
        )

    def _list_jobs_ahead(self, diagnosis: JobDiagnosis) -> tuple[Ref, ...]:
        """Return the first MAX_OBJECTS visible jobs that precede `diagnosis` in its pending queue."""
        if diagnosis.phase != "queued":
            return ()
        keys = takewhile(lambda key: key != diagnosis.key, self._engine.get_pending_keys(diagnosis.cluster_queue))
        jobs = (self._engine.diagnoses[key] for key in keys if key)
        return tuple(islice((job.ref for job in jobs if self._is_visible(job.namespace)), MAX_OBJECTS))


def _add_pod_cause(verdict: Verdict, cause: Cause | None) -> Verdict:
    """Add a `cause` that would delay the job's pods, in place of the causes that announce a start."""
    if cause is None:
        return verdict
    return replace(verdict, causes=(*(item for item in verdict.causes if item.code not in _START_CODES), cause))


def _combine_parts(jobs: Sequence[_SubmittedJob], trials: Sequence[tuple[str, Trial]]) -> Iterator[tuple[str, Trial]]:
    for parent, group in groupby(zip(jobs, trials, strict=True), key=lambda pair: pair[0].members[0].parent):
        part_jobs, results = zip(*group, strict=True)
        if parent is None:
            yield from results
        else:
            parts = [trial for _, trial in results]
            yield (
                results[find_decisive_index(parts)][0],
                combine_trials(parent, parts, [len(job.members) for job in part_jobs]),
            )


def _iter_partial_check_notes(manifest: Submission) -> Iterator[Note]:
    if isinstance(manifest, Job) and manifest.queued_unit == "Pod" and manifest.pod_sets[0].count > MAX_REPLICAS:
        yield Note("partly-checked", f"Only the first {MAX_REPLICAS} of the Deployment's pods were checked.")


def _get_outlook(verdict: Verdict, has_started: bool) -> Outlook:
    codes = {cause.code for cause in verdict.causes}
    if verdict.state == "blocked":
        return "never"
    if codes <= _START_CODES:
        return "starts" if has_started else "unknown"
    return "unknown" if "unknown" in codes else "waits"


def _get_flavors_by_pod_set(diagnosis: JobDiagnosis, assignment: Assignment | None) -> dict[str, tuple[str, ...]]:
    """Return the flavors of `assignment`, or all eligible flavors if it is None."""
    request = diagnosis.workload_request
    if not (request and request.feasible):
        return {}
    flavors: dict[str, tuple[str, ...]] = {}
    for index, group in enumerate(request.groups):
        names = (assignment.flavors[index],) if assignment else group.flavors
        flavors[group.pod_set] = (*flavors.get(group.pod_set, ()), *names)
    return flavors
