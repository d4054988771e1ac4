"""The cause for a job that has free quota but no free nodes. It names other jobs, so it is built at read time."""

from kueueui.diagnosis.cause_factories import build_cause, build_ref
from kueueui.diagnosis.render.contention import JobRedactor, describe_indefinite_holder, list_indefinite_holders
from kueueui.formatting import format_quoted_list, join_sentences
from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.records.pods import HOSTNAME_LABEL
from kueueui.records.queue_state import QueueState, TopologyObstruction
from kueueui.records.verdict import Cause


def find_obstruction(request: WorkloadRequest | None, queue_state: QueueState | None) -> TopologyObstruction:
    obstructions = queue_state.topology_obstructions if queue_state else ()
    return next((item for item in obstructions if request and item.groups == request.groups), TopologyObstruction())


def build_topology_full_cause(
    request: WorkloadRequest | None, queue_state: QueueState | None, redactor: JobRedactor
) -> Cause:
    groups = request.groups if request else ()
    flavors = list(dict.fromkeys(name for group in groups if group.placement for name in group.flavors))
    obstruction = find_obstruction(request, queue_state)
    indefinite = list_indefinite_holders(obstruction.holders)
    message = join_sentences(
        "Its quota is free, but other pods leave no room for all of its pods on the nodes of",
        f"{format_quoted_list(flavors, 'or')}.",
        _describe_obstruction(obstruction, redactor),
        *(describe_indefinite_holder(holder, redactor) for holder in indefinite),
    )
    objects = [
        *(build_ref("ResourceFlavor", name) for name in flavors),
        *redactor.build_refs(obstruction.holders, queue_state.queue.name if queue_state else ""),
    ]
    template = "If {} is not needed, an admin can deactivate it to free its nodes."
    remedies = [redactor.build_deactivate_remedy(holder, template) for holder in indefinite if holder.orphan]
    return build_cause(
        "topology-no-fit", "nobody", "other jobs fill the nodes that it needs", message, objects, remedies
    )


def _describe_obstruction(obstruction: TopologyObstruction, redactor: JobRedactor) -> str:
    if obstruction.has_unplaced_pods:
        names = obstruction.holders and redactor.format_jobs(obstruction.holders, obstruction.holder_count)
        return join_sentences(
            f"Pods that Kueue did not place are in the way{f': {names}' if names else ''}.",
            "It cannot preempt them, and they may never end.",
        )
    if not obstruction.holders:
        return "It would fit there once they end."
    level = "node" if obstruction.level == HOSTNAME_LABEL else obstruction.level.rpartition("/")[2]
    location = f' in the {level} "{obstruction.domain}"' if level else ""
    return f"It would fit{location} without {redactor.format_jobs(obstruction.holders, obstruction.holder_count)}."
