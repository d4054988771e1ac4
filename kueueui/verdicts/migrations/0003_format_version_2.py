"""Convert the stored JSON from format version 1 to 2, in which fields and phases have technical names."""

import json
from itertools import batched
from typing import Any

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.exceptions import IrreversibleError
from django.db.migrations.state import StateApps

# An old field name maps to its new name, or to (new name, the renames of its value). "*" stands for any key of a map.
type Renames = dict[str, str | tuple[str, Renames]]

_CONDITION: Renames = {"since": "transitioned_at"}
_RECORD: Renames = {"created": "created_at", "deleting": "terminating"}
_QUEUE: Renames = _RECORD | {"active": ("active", _CONDITION)}
_GROUP: Renames = {
    "amounts": "requests",
    "placement": ("placement", {"spec": ("spec", {"claims_devices": "has_resource_claims"})}),
}
_JOB_SUMMARY: Renames = {"endless": "long_running", "stuck": "blocking_code"}
_HOLDERS: Renames = {"slot": "flavor_resource", "largest": ("largest", _JOB_SUMMARY)}
_PREEMPTION: Renames = {
    "within_queue": "within_cluster_queue",
    "reclaim": "reclaim_within_cohort",
    "while_borrowing": "borrow_within_cohort",
    "borrowing_threshold": "max_priority_threshold",
}
DIAGNOSIS: Renames = {
    "created": "created_at",
    "conditions": ("conditions", _CONDITION),
    "demand": (
        "workload_request",
        {"needs": ("groups", _GROUP), "least": ("min_groups", _GROUP), "possible": "feasible"},
    ),
    "turn": (
        "wait_reasons",
        {"short": "insufficient_quota", "held_for_pods": "waiting_for_pods_ready", "no_room": "topology_full"},
    ),
    "parked": "inadmissible",
    "leaving": "evicting",
    "podless": "has_no_pods",
    "endless": "long_running",
    "name_stem": "generate_name",
    "made_by": "controller",
}
# By the part of the document's key before the first slash.
DOCUMENTS: dict[str, Renames] = {
    "queue": {
        "queue": ("queue", _QUEUE | {"preemption": ("preemption", _PREEMPTION), "load": "reported_usage"}),
        "pool": "cohort_tree",
        "quotas": ("quotas", {"slot": "flavor_resource"}),
        "holders": ("holders", _HOLDERS),
        "head": ("head", _JOB_SUMMARY),
        "jam": ("blocked_head", _JOB_SUMMARY),
        "victims": ("victims", {"*": ("*", _JOB_SUMMARY)}),
    },
    "pool": {"cohorts": ("cohorts", _RECORD), "holders": ("holders", _HOLDERS), "borrowers": ("borrowers", _HOLDERS)},
    "cluster": {"unready": ("unready", _JOB_SUMMARY)},
    "catalog": {"classes": ("classes", _RECORD), "local_queues": ("local_queues", _QUEUE)},
}
_KEY_PREFIXES = {"pool": "cohort-tree", "line": "pending"}
_PHASES = {"outside": "unqueued", "holding": "reserved"}
_BATCH_SIZE = 500


def rename_fields(value: Any, renames: Renames) -> Any:
    if isinstance(value, list):
        return [rename_fields(item, renames) for item in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for key, item in value.items():
        rule = renames.get(key) or renames.get("*") or key
        if isinstance(rule, str):
            result[rule] = item
        else:
            result[key if rule[0] == "*" else rule[0]] = rename_fields(item, rule[1])
    return result


def _encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _format_culprits(diagnosis: dict[str, Any]) -> str:
    culprits = filter(None, (cause["culprit"] for cause in diagnosis.get("causes", ())))
    texts = dict.fromkeys(f"{culprit['kind']}/{culprit['namespace'] or ''}/{culprit['name']}" for culprit in culprits)
    return "".join("\n" + text.replace("\0", "").encode()[:350].decode(errors="ignore") for text in texts) + "\n"


def convert_jobs(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    jobs = apps.get_model("verdicts", "Job").objects
    for ids in batched(list(jobs.values_list("id", flat=True)), _BATCH_SIZE, strict=False):
        rows = []
        for row_id, text in jobs.filter(id__in=ids).values_list("id", "diagnosis"):
            diagnosis = rename_fields(json.loads(text), DIAGNOSIS)
            diagnosis["phase"] = _PHASES.get(diagnosis["phase"], diagnosis["phase"])
            rows.append((_encode(diagnosis), diagnosis["phase"], _format_culprits(diagnosis), row_id))
        with schema_editor.connection.cursor() as cursor:
            cursor.executemany("UPDATE verdicts_job SET diagnosis = %s, phase = %s, culprits = %s WHERE id = %s", rows)


def convert_documents(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    documents = apps.get_model("verdicts", "SharedDocument").objects
    for key in list(documents.values_list("key", flat=True)):
        prefix, slash, name = key.partition("/")
        body = bytes(documents.get(key=key).body)
        if prefix in DOCUMENTS:
            body = _encode(rename_fields(json.loads(body), DOCUMENTS[prefix])).encode()
        documents.filter(key=key).update(key=_KEY_PREFIXES.get(prefix, prefix) + slash + name, body=body)
    apps.get_model("verdicts", "Progress").objects.update(format_version=2)


def require_empty_tables(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Only `restore` migrates backwards, after it has emptied the tables."""
    if apps.get_model("verdicts", "Progress").objects.exists():
        raise IrreversibleError("Format version 2 cannot be converted to 1. Restore a backup.")


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0002_technical_names")]

    operations = [
        migrations.RunPython(convert_jobs, require_empty_tables),
        migrations.RunPython(convert_documents, migrations.RunPython.noop),
    ]
