"""The API server's rules for names and for its own kinds that a schema cannot express."""

from collections.abc import Iterator

import msgspec

from kueueui.cluster.normalize.metadata import convert_selector
from kueueui.cluster.schema.base import LabelSelector
from kueueui.cluster.schema.decoding import decode_json
from kueueui.cluster.validation.fields import FieldPath, Json, Violation, get_field, iter_fields, require_one_of
from kueueui.cluster.validation.pod_rules import (
    DNS_LABEL_RULE,
    iter_pod_templates,
    validate_labels_and_annotations,
    validate_pod_spec,
    validate_volume_mounts,
)
from kueueui.scheduler.label_matching import find_unmet_requirements, is_dns_label, is_object_name

OBJECT_NAME_RULE = 'may contain only lower-case letters, digits, "-" and ".", and start and end with a letter or digit'
_BUILT_IN_JOB_KINDS = ("Pod", "Job", "CronJob", "Deployment", "StatefulSet")
# A Job's name becomes a label value, and a CronJob appends 11 characters to name its Jobs.
_MAX_NAME_LENGTHS = {"Job": 63, "CronJob": 52}
_GENERATED_PREFIX_LENGTH = 58
_MAX_USER_PRIORITY = 1_000_000_000


def validate_kubernetes_rules(manifest: Json) -> Iterator[Violation]:
    kind = manifest["kind"]
    yield from _validate_name(kind, manifest.get("metadata", {}))
    yield from validate_labels_and_annotations(manifest, ())
    if kind in _BUILT_IN_JOB_KINDS:
        yield from _validate_built_in_job(manifest)
    elif kind == "PriorityClass":
        is_system_class = get_field(manifest, "metadata.name") in ("system-cluster-critical", "system-node-critical")
        if get_field(manifest, "metadata.name", "").startswith("system-") and not is_system_class:
            yield Violation(("metadata", "name"), 'must not start with "system-"')
        if manifest.get("value", 0) > _MAX_USER_PRIORITY and not is_system_class:
            yield Violation(("value",), f"must be at most {_MAX_USER_PRIORITY:,}")
    else:
        # The API server accepts a custom resource, and then rejects the pods that its operator creates.
        for path, template in iter_pod_templates(manifest):
            pod_spec, spec_path = template.get("spec", {}), (*path, "spec")
            violations = list(validate_pod_spec(pod_spec, spec_path))
            if kind == "JobSet":  # it copies each template into a Job, and defaults only the restartPolicy
                violations += require_one_of(iter_fields(pod_spec, "restartPolicy", spec_path), "Never", "OnFailure")
                claims = iter_fields(manifest, "spec.volumeClaimPolicies.*.templates.*.metadata.name")
                violations += validate_volume_mounts(pod_spec, spec_path, (str(name) for _, name in claims))
            yield from (violation._replace(source="pod-creation") for violation in violations)


def _validate_name(kind: str, metadata: Json) -> Iterator[Violation]:
    field = "name" if metadata.get("name") else "generateName"
    name = metadata.get("name") or metadata.get("generateName", "")[:_GENERATED_PREFIX_LENGTH] + "xxxxx"
    max_length = _MAX_NAME_LENGTHS.get(kind, 253)
    if kind in ("Namespace", "StatefulSet") and not is_dns_label(name):
        yield Violation(("metadata", field), DNS_LABEL_RULE)
    elif len(name) > max_length:
        yield Violation(("metadata", field), f"must be at most {max_length} characters")
    elif not is_object_name(name):
        yield Violation(("metadata", field), OBJECT_NAME_RULE)


def _validate_built_in_job(manifest: Json) -> Iterator[Violation]:
    kind, spec = manifest["kind"], manifest.get("spec", {})
    templates = list(iter_pod_templates(manifest))
    if not templates:
        yield Violation(("spec", "jobTemplate", "spec") if kind == "CronJob" else ("spec",), "is required")
    for path, template in templates:
        pod_spec, spec_path = template.get("spec", {}), (*path, "spec")
        if not pod_spec:
            yield Violation(spec_path, "is required")
            return
        if path:
            yield from validate_labels_and_annotations(template, path)
        yield from validate_pod_spec(pod_spec, spec_path)
        claim_names = (name for _, name in iter_fields(spec, "volumeClaimTemplates.*.metadata.name"))
        yield from validate_volume_mounts(pod_spec, spec_path, claim_names)
        policy, policy_path = pod_spec.get("restartPolicy") or "Always", (*spec_path, "restartPolicy")
        if kind == "Pod":
            yield from require_one_of([(policy_path, policy)], "Always", "OnFailure", "Never")
        elif kind in ("Job", "CronJob"):
            if policy not in ("Never", "OnFailure"):
                yield Violation(policy_path, "must be Never or OnFailure in a Job")
            yield from _validate_job_spec(spec if kind == "Job" else spec["jobTemplate"]["spec"], path[:-1])
        else:
            if policy != "Always":
                yield Violation(policy_path, f"must be Always in a {kind}")
            yield from _validate_replicated_spec(spec)
    if kind == "CronJob":
        yield from require_one_of(iter_fields(manifest, "spec.concurrencyPolicy"), "Allow", "Forbid", "Replace")
        if len(spec["schedule"].split()) != 5 and not spec["schedule"].startswith("@"):
            yield Violation(("spec", "schedule"), "must have 5 fields, or be a macro such as @daily")


def _require_non_negative(spec: Json, pattern: str, path: FieldPath) -> Iterator[Violation]:
    for field_path, value in iter_fields(spec, pattern, path):
        if value < 0:
            yield Violation(field_path, "must not be negative")


def _validate_job_spec(spec: Json, path: FieldPath) -> Iterator[Violation]:
    counters = "parallelism|completions|backoffLimit|activeDeadlineSeconds|ttlSecondsAfterFinished"
    yield from _require_non_negative(spec, counters, path)
    yield from require_one_of(iter_fields(spec, "completionMode", path), "NonIndexed", "Indexed")
    is_indexed = spec.get("completionMode") == "Indexed"
    if is_indexed and "parallelism" in spec and "completions" not in spec:
        yield Violation((*path, "completions"), "is required when completionMode is Indexed")
    for field_path, _ in iter_fields(spec, "backoffLimitPerIndex|successPolicy", path):
        if not is_indexed:
            yield Violation(field_path, "requires completionMode: Indexed")
    if "podFailurePolicy" in spec and get_field(spec, "template.spec.restartPolicy") == "OnFailure":
        yield Violation((*path, "template", "spec", "restartPolicy"), "must be Never when podFailurePolicy is set")


def _validate_replicated_spec(spec: Json) -> Iterator[Violation]:
    yield from _require_non_negative(spec, "replicas", ("spec",))
    selector = convert_selector(decode_json(msgspec.json.encode(spec["selector"]), LabelSelector))
    if not selector:
        yield Violation(("spec", "selector"), "must not be empty")
    elif find_unmet_requirements(selector, get_field(spec, "template.metadata.labels", {})):
        yield Violation(("spec", "selector"), "must match spec.template.metadata.labels")
