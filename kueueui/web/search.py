"""Job search on pasted text: a name, `job.batch/x`, `namespace/x`, a kubectl command or its output."""

import re
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from django.db.models import Q

from kueueui.diagnosis.state.owner_graph import get_label_or_annotation
from kueueui.mirror.queries import decode_records, get_live_objects
from kueueui.records.base import POD_GROUP_NAME_KEY
from kueueui.records.jobs import Job as JobRecord
from kueueui.records.pods import Pod
from kueueui.verdicts.queries.filters import sort_jobs
from kueueui.verdicts.queries.job_references import JobReference, parse_job_reference
from kueueui.verdicts.queries.jobs import JobQuerySet, JobRow, load_job_rows, select_job_rows
from kueueui.verdicts.scope import Scope

MAX_QUERY_LENGTH = 1000
MAX_RESULTS = 25
_MAX_CANDIDATES = 4 * MAX_RESULTS
_MAX_WORDS = 24
_MAX_OWNER_DEPTH = 5
_WORD_PATTERN = re.compile(r"[a-z0-9](?:[-a-z0-9.:/]*[a-z0-9])?")
_NAMESPACE_OPTION_PATTERN = re.compile(r"(?<!\S)(?:-n[=\s]*|--namespace[=\s]+)[\"']?([-a-z0-9]+)")
_KIND_PATTERN = re.compile(r".+\.(batch|apps|io|org|dev)|(job|jobset|pod|workload)s?")
# Words from kubectl's commands and output.
_STOP_WORD_PATTERN = re.compile(r"kubectl|describe|get|logs|namespace|created|pending|suspended")


class SearchResult(NamedTuple):
    """In each list, stuck jobs are first and deleted jobs last."""

    exact: list[JobRow]  # the job, or its Workload, Pod or child Job, has the name, namespace and kind in the query
    similar: list[JobRow]

    @property
    def is_truncated(self) -> bool:
        return len(self.exact) + len(self.similar) == MAX_RESULTS


def search_jobs(scope: Scope, query: str) -> SearchResult:
    references = _parse_references(query[:MAX_QUERY_LENGTH].lower())
    if not references:
        return SearchResult([], [])
    exact = _find_by_references(scope, references)[:MAX_RESULTS]
    if exact and query.strip().lower() != references[0].name:
        return SearchResult(exact, [])
    names = [reference.name for reference in references]
    bare_references = [JobReference(name) for name in names]
    similar = [] if exact or bare_references == references else _find_by_references(scope, bare_references)
    similar = similar or _find_by_substrings(scope, references)
    if not exact and not similar:
        similar = _find_by_longest_prefix(scope, max(names, key=len))
    return SearchResult(exact, [row for row in similar if row not in exact][: MAX_RESULTS - len(exact)])


def _parse_references(query: str) -> list[JobReference]:
    """Return a reference for each word of `query` that may be an object's name, qualified by its context."""
    namespaces = tuple(_NAMESPACE_OPTION_PATTERN.findall(query)[-1:])
    words = _WORD_PATTERN.findall(_NAMESPACE_OPTION_PATTERN.sub(" ", query))[:_MAX_WORDS]
    references = []
    for index, word in enumerate(words):
        if "/" not in word and (_KIND_PATTERN.fullmatch(word) or _STOP_WORD_PATTERN.fullmatch(word)):
            continue
        name, qualifiers = parse_job_reference(word)
        previous_word = words[index - 1] if index else ""
        # In the output of `kubectl get --all-namespaces`, the first column is the namespace.
        follows_namespace = index == 1 and "/" not in previous_word and not _STOP_WORD_PATTERN.fullmatch(previous_word)
        if follows_namespace or _KIND_PATTERN.fullmatch(previous_word):
            qualifiers += (previous_word,)
        references.append(JobReference(name, qualifiers + namespaces))
    return references or [JobReference(word, namespaces) for word in words]


def _find_by_references(scope: Scope, references: Sequence[JobReference]) -> list[JobRow]:
    objects = reduce(or_, (Q(name=reference.name) & reference.match_object() for reference in references))
    workloads = reduce(or_, (Q(workload=reference.name) & reference.match_workload() for reference in references))
    jobs = select_job_rows(scope).filter(objects | workloads | _build_owner_filter(scope, objects))
    return _fetch_candidates(scope, jobs)


def _fetch_candidates(scope: Scope, jobs: JobQuerySet) -> list[JobRow]:
    # Selecting only the ids lets the scan use a covering index.
    row_ids = list(sort_jobs(jobs, "state").values_list("id", flat=True)[:_MAX_CANDIDATES])
    return sorted(load_job_rows(scope, row_ids, "name"), key=lambda row: row.deleted_at is not None)


def _build_owner_filter(scope: Scope, child_filter: Q) -> Q:
    """Match the jobs that own, directly or transitively, a Pod or child Job that matches `child_filter`."""
    rows = get_live_objects().filter(child_filter, kind__in=["Pod", "Job"])
    if scope.tenants is not None:
        rows = rows.filter(namespace__in=list(scope.tenants))
    keys: set[str] = set()
    for _ in range(_MAX_OWNER_DEPTH):
        children = [record for record in decode_records(rows[:_MAX_CANDIDATES]) if isinstance(record, Pod | JobRecord)]
        for child in children:
            if pod_group := get_label_or_annotation(child, POD_GROUP_NAME_KEY):
                keys.add(f"{child.namespace}/{pod_group}")
        owner_uids = [owner.uid for child in children for owner in child.owners]
        if not owner_uids:
            break
        keys.update(owner_uids)
        rows = get_live_objects().filter(uid__in=owner_uids)
    # Existing and deleted jobs have separate indexes on `key`.
    owners = select_job_rows(scope).filter(Q(key__in=keys, deleted_at=None) | Q(key__in=keys, deleted_at__isnull=False))
    return Q(id__in=list(owners.values_list("id", flat=True)))


def _find_by_substrings(scope: Scope, references: Sequence[JobReference]) -> list[JobRow]:
    """Return the jobs that contain every name in `references`, preferring those that satisfy the qualifiers."""
    jobs = select_job_rows(scope)
    for name, _ in references:
        jobs = jobs.filter(Q(name__contains=name) | Q(workload__contains=name) | Q(namespace__contains=name))
    qualifier_filter = Q(*(reference.match_object() for reference in references if reference.qualifiers))
    qualified_rows = _fetch_candidates(scope, jobs.filter(qualifier_filter)) if qualifier_filter else []
    return qualified_rows or _fetch_candidates(scope, jobs)


def _find_by_longest_prefix(scope: Scope, pod_name: str) -> list[JobRow]:
    """Guess a deleted Pod's job by name prefix, since the Pod's owner references are no longer mirrored."""
    prefixes = [pod_name[:index] for index, character in enumerate(pod_name) if character == "-"]
    rows = _fetch_candidates(scope, select_job_rows(scope).filter(name__in=prefixes))
    max_length = max((len(row.name) for row in rows), default=0)
    return [row for row in rows if len(row.name) == max_length]
