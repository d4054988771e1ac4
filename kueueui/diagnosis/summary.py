"""The state, cause codes and culprit of a verdict, computed without the SharedState.

Job lists filter and sort by these values.
"""

from functools import cache, lru_cache
from typing import NamedTuple

from kueueui.diagnosis.registry import CAUSE_ORDER
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.verdict import Cause, Ref, State, Who


class VerdictSummary(NamedTuple):
    state: State
    who: Who
    codes: tuple[str, ...]
    culprit: Ref | None


@cache
def _get_reason_codes(reasons: WaitReasons) -> tuple[str, ...]:
    flags = {
        "topology-no-fit": reasons.topology_full,
        "preemption-in-progress": reasons.preempting,
        "behind-queue-head": reasons.behind_head,
        "quota-in-use": reasons.insufficient_quota,
        "waiting-for-pods-ready": reasons.waiting_for_pods_ready,
    }
    return tuple(code for code, is_set in flags.items() if is_set)


def get_wait_codes(diagnosis: JobDiagnosis) -> tuple[str, ...]:
    """Return the cause codes for a pending job's wait reasons, or `awaiting-kueue` if the job has no cause at all."""
    if diagnosis.outcome or diagnosis.phase not in ("unqueued", "queued"):
        return ()
    return _get_reason_codes(diagnosis.wait_reasons) or (() if diagnosis.causes else ("awaiting-kueue",))


def get_cause_rank(code: str, blocks: bool) -> tuple[bool, int]:
    """Return the sort key of a cause: blocking causes first, then registry order."""
    return not blocks, CAUSE_ORDER.get(code, len(CAUSE_ORDER))


def summarize_diagnosis(diagnosis: JobDiagnosis) -> VerdictSummary:
    causes, wait_codes = diagnosis.causes, get_wait_codes(diagnosis)
    if not (causes or wait_codes):
        return VerdictSummary("finished" if diagnosis.outcome else "running", "nobody", (), None)
    summarize = _summarize_causes if causes else _summarize_memoized
    return summarize(causes, wait_codes, diagnosis.wait_reasons.head_blocked, diagnosis.cluster_queue)


def _summarize_causes(
    causes: tuple[Cause, ...], wait_codes: tuple[str, ...], is_head_blocked: bool, queue_name: str
) -> VerdictSummary:
    queue = Ref("ClusterQueue", None, queue_name) if queue_name else None
    entries = [(get_cause_rank(cause.code, cause.blocks), cause.code, cause.who, cause.culprit) for cause in causes]
    for code in wait_codes:
        blocks = code == "behind-queue-head" and is_head_blocked
        entries.append((get_cause_rank(code, blocks), code, "admin" if blocks else "nobody", queue))
    entries.sort(key=lambda entry: entry[0])
    (is_transient, _), _, who, culprit = entries[0]
    codes = tuple([code for _, code, _, _ in entries])
    return VerdictSummary("waiting" if is_transient else "blocked", who, codes, culprit)


_summarize_memoized = lru_cache(maxsize=4096)(_summarize_causes)  # most pending jobs only wait, for the same reasons
