"""Removes other tenants' jobs and ClusterQueues from the text that is stored for one namespace."""

import re

from msgspec.structs import replace

from kueueui.records.verdict import Cause, Finding, Remedy

REDACTED_JOB = "a job in another namespace"

# Resource names and label keys also have the form "namespace/name", so match on the word that Kueue writes before it.
_JOB_REFERENCE_PATTERN = re.compile(
    r"(?i)\b(workloads?|pods?|jobs?|timeout|(?<!gated )by|(?<!quota )(?<!quota only )(?<!asks )for|of):? "
    r"\"?([a-z0-9][-a-z0-9]*)/([a-z0-9][-.a-z0-9]*[a-z0-9])\"?(?: in ClusterQueue [-.a-z0-9]*[a-z0-9])?"
)
_UID_PATTERN = re.compile(r" ?\(UID: [^)]*\)")
_PREEMPTION_DETAILS_PATTERN = re.compile(r"; preempt(?:or|ee) (?:path|effective priority)[^;]*")
_QUEUE_SUGGESTION_PATTERN = re.compile(r' Was "[^"]*" meant\?')
_MISSING_QUEUE_REMEDY = Remedy(
    "If that name is a typo, an admin can create the LocalQueue again with the right one. Otherwise, an admin can "
    "create the ClusterQueue."
)


def remove_preemption_details(text: str) -> str:
    """Return `text` without the UIDs, cohort paths and priorities that Kueue appends to a preemption's message."""
    return _PREEMPTION_DETAILS_PATTERN.sub("", _UID_PATTERN.sub("", text)) if "UID" in text or "/" in text else text


def redact_other_namespaces(text: str, namespace: str) -> str:
    """Return `text` without preemption details and references to jobs outside `namespace`."""

    def redact_match(match: re.Match[str]) -> str:
        is_foreign_job = match[2] != namespace and not match[2].isdecimal()
        return f"{match[1]} ({REDACTED_JOB})" if is_foreign_job else match[0]

    text = remove_preemption_details(text)
    return _JOB_REFERENCE_PATTERN.sub(redact_match, text) if "/" in text else text


def redact_queue_suggestion[ProblemT: (Cause, Finding)](problem: ProblemT) -> ProblemT:
    """Return `problem` in a form that is the same whether or not a ClusterQueue resembles the missing one."""
    if problem.code != "cluster-queue-missing" or not problem.objects:
        return problem
    missing_ref, *other_refs = problem.objects
    return replace(
        problem,
        message=_QUEUE_SUGGESTION_PATTERN.sub("", problem.message),
        objects=(missing_ref, *(ref for ref in other_refs if ref.kind != "ClusterQueue")),
        remedies=(_MISSING_QUEUE_REMEDY,),
    )
