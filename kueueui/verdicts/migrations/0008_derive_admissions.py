"""Derive admissions, waits and quota versions from the jobs, timelines and queue states that are already stored."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, pairwise
from typing import Any

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

type JsonObject = dict[str, Any]

_BATCH_SIZE = 500
_ENDINGS = {
    "Succeeded": "succeeded",
    **dict.fromkeys(("Failed", "FailedToStart", "OutOfSync"), "failed"),
    **dict.fromkeys(("Deleted", "OwnerNotFound"), "deleted"),
}
_EVICTION_TYPES = ("eviction", "preemption")


def _encode(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _find_usage(diagnosis: JsonObject) -> list[Any]:
    """Return the job's latest usage. A pending job has none, so use its requests if they allow only one flavor."""
    groups = (diagnosis.get("workload_request") or {}).get("groups", ())
    if "usage" in diagnosis or any(len(group["flavors"]) != 1 for group in groups):
        return list(diagnosis.get("usage", ()))
    usage: dict[tuple[str, str], int] = defaultdict(int)
    for group in groups:
        for resource, quantity in group["requests"]:
            usage[group["flavors"][0], resource] += quantity
    return sorted(usage.items())


def _iter_intervals(job: Any, diagnosis: JsonObject, entries: list[Any]) -> Iterator[JsonObject]:
    """Yield the time and ending columns of each admission of `job`, oldest first."""
    reserved_at = diagnosis.get("reserved_at")
    started_at = None
    eviction: JsonObject = {}
    for entry in entries:
        if entry.type in _EVICTION_TYPES:
            eviction = {"evicted_at": entry.at, "eviction_reason": entry.code}
            if reserved_at is None or entry.at < reserved_at:
                if started_at:  # only the timeline has this admission, and the usage is that of a later one
                    times = {"reserved_at": started_at, "started_at": started_at, "ended_at": entry.at}
                    yield times | eviction | {"ending": "evicted", "is_estimated": True}
                started_at, eviction = None, {}
        elif (entry.type, entry.state) == ("verdict", "running") or (entry.type, entry.code) == ("event", "Admitted"):
            started_at = started_at or entry.at
    if reserved_at is None:
        return
    columns = {"reserved_at": reserved_at, "started_at": diagnosis.get("started_at")} | eviction
    if diagnosis["phase"] != "reserved":
        ending = _ENDINGS.get(diagnosis.get("outcome", ""), "unknown")
        ended_at = diagnosis.get("finished_at") or job.deleted_at or job.changed_at
        columns |= {"ended_at": max(ended_at, reserved_at), "is_estimated": "finished_at" not in diagnosis}
        columns["ending"] = "evicted" if eviction and ending == "deleted" else ending
    yield columns


def _iter_admissions(job: Any, entries: list[Any]) -> Iterator[JsonObject]:
    diagnosis = json.loads(job.diagnosis)
    if not (diagnosis.get("workload_uid") and (usage := _find_usage(diagnosis))):
        return
    copied_columns = ("tenant", "namespace", "workload", "local_queue", "cluster_queue", "priority", "priority_class")
    shared = {name: getattr(job, name) for name in copied_columns}
    shared |= {"job_id": job.id, "owner": job.owner, "workload_uid": diagnosis["workload_uid"], "usage": _encode(usage)}
    queued_at = job.created_at
    for index, columns in enumerate(_iter_intervals(job, diagnosis, entries)):
        yield shared | columns | {"is_first": index == 0, "queued_at": min(queued_at, columns["reserved_at"])}
        queued_at = columns.get("ended_at")


def _list_waits(entries: list[Any]) -> list[tuple[float, str, int]]:
    """Return the start and cause of each wait that has ended, with the id of the entry that ends it."""
    transitions = (entry for entry in entries if entry.type in ("verdict", "deletion"))
    return [
        (previous.at, previous.code, entry.id)
        for previous, entry in pairwise(transitions)
        if previous.type == "verdict" and previous.state in ("waiting", "blocked")
    ]


def derive_admissions(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    jobs, timeline = apps.get_model("verdicts", "Job").objects, apps.get_model("verdicts", "TimelineEntry").objects
    admission_model = apps.get_model("verdicts", "Admission")
    for ids in batched(list(jobs.values_list("id", flat=True)), _BATCH_SIZE, strict=False):
        entries_by_job = defaultdict(list)
        entries = timeline.filter(job_id__in=ids).order_by("at", "id")
        for entry in entries.values_list("id", "job_id", "at", "type", "state", "code", named=True):
            entries_by_job[entry.job_id].append(entry)
        admissions = (
            admission_model(**columns)
            for job in jobs.filter(id__in=ids)
            for columns in _iter_admissions(job, entries_by_job[job.id])
        )
        admission_model.objects.bulk_create(admissions, ignore_conflicts=True)
        with schema_editor.connection.cursor() as cursor:
            cursor.executemany(
                "UPDATE verdicts_timelineentry SET wait_started_at = %s, wait_cause = %s WHERE id = %s",
                [wait for job_entries in entries_by_job.values() for wait in _list_waits(job_entries)],
            )
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.connection.check_constraints()  # deferred checks would block a later ALTER TABLE in a restore


def derive_quota_versions(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Record each queue's stored cohort, with its nominal quota as sampled since the history began."""
    version_model, samples = apps.get_model("verdicts", "QuotaVersion"), apps.get_model("verdicts", "Sample").objects
    for document in apps.get_model("verdicts", "SharedDocument").objects.filter(key__startswith="queue/"):
        queue = json.loads(bytes(document.body))["queue"]
        queue_samples = samples.filter(series__tenant="", series__cluster_queue=queue["name"]).order_by("at", "id")
        previous_nominal = None
        for at, levels_json in queue_samples.values_list("at", "levels"):
            levels = sorted(json.loads(levels_json).items())
            nominal = [
                (key.split("/", 2)[1:], round(value * 1000)) for key, value in levels if key.startswith("quota/")
            ]
            if nominal != previous_nominal:
                version_model.objects.create(
                    cluster_queue=queue["name"], at=at, cohort=queue.get("cohort", ""), nominal=_encode(nominal)
                )
            previous_nominal = nominal


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0007_admissions")]

    operations = [
        migrations.RunPython(derive_admissions, migrations.RunPython.noop),
        migrations.RunPython(derive_quota_versions, migrations.RunPython.noop),
    ]
