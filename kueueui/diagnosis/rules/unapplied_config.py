"""Corrects a diagnosis while Kueue runs with an earlier version of its ConfigMap, which it reads only at startup.

That version cannot be read, so any setting may differ from the present one.
"""

from collections.abc import Sequence

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_record_ref
from kueueui.diagnosis.render.kubectl import build_restart_command
from kueueui.diagnosis.rules.devices import parse_device_rejection
from kueueui.diagnosis.rules.kueue_status import parse_reported_cause, quote_refusal
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import format_list, format_timestamp, join_sentences
from kueueui.records.base import Timestamp
from kueueui.records.verdict import Cause, Note, Remedy

_SETTING_CODES = frozenset(
    {"integration-disabled", "namespace-not-managed", "kind-not-dispatchable"}
    | {"device-class-unmapped", "device-claim-unsupported"}
)
# These depend on `resources` in the configuration, unless the Workload's status has the requests that Kueue computed.
_REQUEST_CODES = frozenset({"resource-not-covered", "exceeds-max-quota"})


def _describe_edit(edited_at: Timestamp) -> str:
    return (
        f"Kueue's ConfigMap was edited at {format_timestamp(edited_at)}, and Kueue has not restarted since, so it "
        "may still use earlier settings."
    )


def build_unapplied_config_cause(store: ObjectStore, edited_at: Timestamp, detail: str) -> Cause:
    """Build the `unknown` cause that replaces a conclusion from the edited settings, which `detail` states."""
    return build_cause(
        "unknown",
        "nobody",
        "Kueue has not restarted since its configuration was edited",
        join_sentences(_describe_edit(edited_at), detail),
        [build_record_ref(store.config)],
        [Remedy("An admin can restart Kueue to apply the edit.", build_restart_command(store.config.namespace))],
    )


def apply_unapplied_config(builder: DiagnosisBuilder) -> None:
    """Replace the causes that follow from the edited settings and that Kueue has not confirmed, or else add a note."""
    store, workload = builder.store, builder.workload
    if not (edited_at := store.unapplied_config_edited_at):
        return
    unverified = _list_unverified_causes(builder)
    # The earlier settings may exclude a job whose Workload is overdue.
    is_overdue = not workload and any(cause.code in ("awaiting-kueue", "unknown") for cause in builder.causes)
    if not (unverified or is_overdue):
        builder.notes.append(Note("config-not-applied", f"{_describe_edit(edited_at)} This answer uses the new ones."))
        return
    detail = join_sentences(
        bool(unverified) and f"With the new ones, {format_list(cause.headline for cause in unverified)}.",
        is_overdue and "Those may exclude the job from Kueue.",
        quote_refusal(workload),
    )
    other_causes = (cause for cause in builder.causes if cause not in unverified and cause.code != "awaiting-kueue")
    builder.causes = [build_unapplied_config_cause(store, edited_at, detail), *other_causes]


def _list_unverified_causes(builder: DiagnosisBuilder) -> Sequence[Cause]:
    workload = builder.workload
    codes = _SETTING_CODES if workload and workload.requests else _SETTING_CODES | _REQUEST_CODES
    reported = (parse_reported_cause(workload), parse_device_rejection(builder.store, workload)) if workload else ()
    codes -= {cause.code for cause in reported if cause}
    return [cause for cause in builder.causes if cause.code in codes and not cause.cluster]
