"""Dynamic resource allocation: the quota that Kueue charges for a pod's devices, as in its `dra` package."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE, build_kubectl_command, build_touch_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore, memoize_rule
from kueueui.formatting import format_quoted_list, join_sentences
from kueueui.records.base import MilliQuantity, ResourceList, find_condition
from kueueui.records.cluster_config import DeviceClassMapping
from kueueui.records.devices import DeviceClass, ResourceClaimTemplate
from kueueui.records.jobs import Workload
from kueueui.records.pods import PodSet, PodSpec
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause, Note, Remedy, Who
from kueueui.scheduler.pod_requests import get_effective_requests, sum_resources
from kueueui.scheduler.releases import Feature

# With these causes, Kueue keeps a Workload out of its ClusterQueue.
REJECTION_CODES = frozenset(
    {"device-class-unmapped", "device-claim-unsupported", "claim-template-missing", "devices-unavailable"}
)
_TEMPLATE_KIND = "ResourceClaimTemplate"
_UNSUPPORTED_HEADLINE = "Kueue does not support the way in which it claims devices"
# (pattern of Kueue's message, code, who, headline)
_REJECTION_PATTERNS: tuple[tuple[str, str, Who, str], ...] = (
    (r"DeviceClass (?P<name>\S+) is not mapped", "device-class-unmapped", "admin", "its device class has no quota"),
    (r"failed to get claim spec.* not found", "claim-template-missing", "submitter", "its claim template is missing"),
    (
        r"insufficient matching devices|failed to get DeviceClass|no consumesCounters entry",
        "devices-unavailable",
        "admin",
        "too few devices match its claim",
    ),
    (r"uses DRA resources but", "device-claim-unsupported", "admin", "Kueue is not set up for devices"),
    (
        r"use of resource claims|resourceClaims\[\d+\]\.devices\..*Invalid value|resolves to DeviceClass",
        "device-claim-unsupported",
        "submitter",
        _UNSUPPORTED_HEADLINE,
    ),
)


class DeviceCharge(NamedTuple):
    """How devices change the quota usage of one pod."""

    requests: ResourceList = ()
    replaced: frozenset[str] = frozenset()  # the extended resources that `requests` stands for
    causes: tuple[Cause, ...] = ()  # if there are any, `requests` is incomplete

    def apply_to(self, requests: ResourceList) -> ResourceList:
        """Kueue does this after its exclusions and transformations."""
        if not self.requests:
            return requests
        return sum_resources([tuple(item for item in requests if item[0] not in self.replaced), self.requests])


def find_overlooked_resource(store: ObjectStore, pod_sets: Sequence[PodSet]) -> str:
    """Return an extended resource of a DeviceClass that Kueue misses, since `pod_sets` have it only as a limit."""
    classes = get_extended_resource_classes(store)
    if not classes or any(pod_set.spec.has_resource_claims for pod_set in pod_sets):
        return ""
    containers = [item for pod_set in pod_sets for item in (*pod_set.spec.containers, *pod_set.spec.init_containers)]
    if any(quantity and resource in classes for item in containers for resource, quantity in item.requests):
        return ""
    limited = next(
        (resource for item in containers for resource, quantity in item.limits if quantity and resource in classes), ""
    )
    is_overlooked = (
        limited
        and store.has_feature(Feature.DRA_EXTENDED_RESOURCES)
        and not store.has_feature(Feature.DRA_EXTENDED_FROM_DEFAULTS)
    )
    return limited if is_overlooked else ""


def build_overlooked_resource_note(store: ObjectStore, pod_sets: Sequence[PodSet]) -> Note | None:
    resource = find_overlooked_resource(store, pod_sets)
    mapping = _find_mapping(store, get_extended_resource_classes(store)[resource].name) if resource else None
    if mapping is None or mapping.resource == resource:
        return None
    message = (
        f"It has {resource} only as a limit, so this release of Kueue charges it under that name. With an equal "
        f"request, it would be charged as {mapping.resource}."
    )
    return Note("device-limit-only", message)


def compute_device_charge(
    store: ObjectStore, namespace: str, spec: PodSpec, pod_sets: Sequence[PodSet]
) -> DeviceCharge:
    """`spec` is that of one of the Workload's `pod_sets`, with its defaults."""
    if not (spec.has_resource_claims or get_extended_resource_classes(store)) or find_overlooked_resource(
        store, pod_sets
    ):
        return DeviceCharge()
    extended_requests = get_extended_requests(store, spec)
    if not (spec.has_resource_claims or extended_requests):
        return DeviceCharge()
    if not store.has_feature(Feature.DRA):
        is_rejected = spec.has_resource_claims and store.has_feature(Feature.DRA_REJECT_WHEN_DISABLED)
        return DeviceCharge(causes=(_build_gate_cause(store),) if is_rejected else ())
    totals: Counter[str] = Counter()
    causes = list(_charge_claims(store, namespace, spec, totals))
    if extended_requests and not store.has_feature(Feature.DRA_EXTENDED_RESOURCES):
        extended_requests = {}
    for resource, quantity in extended_requests.items():
        device_class = get_extended_resource_classes(store)[resource]
        mapping = _find_mapping(store, device_class.name)
        totals[mapping.resource if mapping else resource] += quantity
        if mapping and _is_charged_by_source(store, mapping):
            message = (
                f'It requests {resource}, which stands for the DeviceClass "{device_class.name}". Kueue charges that '
                "class by the size of each device, and so takes it only through a ResourceClaimTemplate."
            )
            remedy = build_resubmit_remedy(f"with a claim template in place of {resource}")
            objects = [build_record_ref(device_class)]
            causes.append(
                build_cause("device-claim-unsupported", "submitter", _UNSUPPORTED_HEADLINE, message, objects, [remedy])
            )
    return DeviceCharge(tuple(sorted(totals.items())), frozenset(extended_requests), tuple(causes))


@memoize_rule
def get_extended_resource_classes(store: ObjectStore) -> Mapping[str, DeviceClass]:
    """Return the DeviceClass that serves each extended resource: the newest, and then the first by name."""
    classes: dict[str, DeviceClass] = {}
    for device_class in sorted(store.list_objects(DeviceClass), key=lambda item: -item.created_at):
        if device_class.extended_resource:
            classes.setdefault(device_class.extended_resource, device_class)
    return classes


def get_extended_requests(store: ObjectStore, spec: PodSpec) -> dict[str, MilliQuantity]:
    """Return the pod's requests that a DeviceClass serves. Kueue counts a sidecar as any other init container here."""
    totals = {}
    for resource in get_extended_resource_classes(store):
        regular = sum(get_effective_requests(container).get(resource, 0) for container in spec.containers)
        initial = (get_effective_requests(container).get(resource, 0) for container in spec.init_containers)
        if (quantity := max([regular, *initial])) > 0:
            totals[resource] = quantity
    return totals


def _find_mapping(store: ObjectStore, class_name: str) -> DeviceClassMapping | None:
    return next((mapping for mapping in store.config.device_mappings if class_name in mapping.device_classes), None)


def _is_charged_by_source(store: ObjectStore, mapping: DeviceClassMapping) -> bool:
    return (mapping.has_counter_source and store.has_feature(Feature.DRA_PARTITIONABLE_DEVICES)) or (
        mapping.has_capacity_source and store.has_feature(Feature.DRA_CONSUMABLE_CAPACITY)
    )


def _charge_claims(store: ObjectStore, namespace: str, spec: PodSpec, totals: Counter[str]) -> Iterator[Cause]:
    """Add the devices of each claim template to `totals`, and yield the cause for those that cannot be charged."""
    if spec.shared_claims:
        message = (
            f"Its pods use the ResourceClaim {format_quoted_list(spec.shared_claims)} directly (resourceClaimName). "
            "Kueue admits only pods that get claims of their own, from a ResourceClaimTemplate."
        )
        objects = [build_ref("ResourceClaim", name, namespace) for name in spec.shared_claims]
        remedy = build_resubmit_remedy("with resourceClaimTemplateName in place of resourceClaimName")
        yield build_cause("device-claim-unsupported", "submitter", _UNSUPPORTED_HEADLINE, message, objects, [remedy])
    elif spec.has_resource_claims and not spec.claim_templates:
        yield _build_unknown_cause("Its resourceClaims name no template.")
    for name in spec.claim_templates:
        template = store.get_object(ResourceClaimTemplate, name, namespace)
        if template is None:
            yield _build_missing_template_cause(store, namespace, name)
            continue
        if fields := list(dict.fromkeys(_iter_unsupported_fields(store, template))):
            yield _build_unsupported_cause(template, fields)
        for request in template.requests:
            if request.admin_access:
                continue
            if request.alternatives:
                if not fields:
                    yield _build_unknown_cause("Kueue chooses the charge for firstAvailable by its own alpha rules.")
            elif not (mapping := _find_mapping(store, request.device_class)):
                yield _build_unmapped_cause(store, template, request.device_class)
            elif _is_charged_by_source(store, mapping):
                yield _build_unknown_cause(f"Kueue charges {mapping.resource} by the size of the devices that match.")
            else:
                totals[mapping.resource] += request.count * 1000


def check_claim_selectors(store: ObjectStore, namespace: str, pod_sets: Sequence[PodSet]) -> Cause | None:
    """Return an `unknown` cause if Kueue, which has not seen the job yet, will match CEL selectors against devices."""
    for name in (name for pod_set in pod_sets for name in pod_set.spec.claim_templates):
        template = store.get_object(ResourceClaimTemplate, name, namespace)
        if template and any(item.has_selectors for item in template.requests) and store.has_feature(Feature.DRA):
            message = (
                f'The {_TEMPLATE_KIND} "{name}" has CEL selectors, which are not evaluated here. Kueue refuses the job '
                "if too few devices match them."
            )
            headline = "whether enough devices match its selectors is not known"
            return build_cause("unknown", "nobody", headline, message, [build_record_ref(template)])
    return None


def _iter_unsupported_fields(store: ObjectStore, template: ResourceClaimTemplate) -> Iterator[str]:
    optional_fields = [
        ("constraints", template.has_constraints, Feature.DRA_CONSTRAINTS_AND_CONFIG),
        ("config", template.has_config, Feature.DRA_CONSTRAINTS_AND_CONFIG),
    ]
    for request in template.requests:
        if request.allocates_all and not request.admin_access:
            yield "allocationMode: All"
        optional_fields += [
            ("firstAvailable", bool(request.alternatives), Feature.DRA_PRIORITIZED_LIST),
            ("selectors", request.has_selectors, Feature.DRA_SELECTORS),
            ("adminAccess", request.admin_access, Feature.DRA_ADMIN_ACCESS),
        ]
    yield from (field for field, is_set, feature in optional_fields if is_set and not store.has_feature(feature))


def _build_unknown_cause(reason: str, remedy: Remedy | None = None) -> Cause:
    message = f"It claims devices, and their quota could not be worked out. {reason}"
    return build_cause("unknown", "nobody", "the quota for its devices is not known", message, remedies=[remedy])


def _build_config_remedy(store: ObjectStore, change: str) -> Remedy:
    config = store.config
    command = config.name and build_kubectl_command("edit", "configmap", config.name, namespace=config.namespace)
    return Remedy(f"{change} in Kueue's configuration, and restart Kueue.", command or None)


def _build_gate_cause(store: ObjectStore) -> Cause:
    message = f"It claims devices, which Kueue refuses while its feature gate {Feature.DRA} is off."
    remedies = [_build_config_remedy(store, f"Turn on {Feature.DRA}"), build_resubmit_remedy("without the claim")]
    return build_cause("device-claim-unsupported", "admin", "Kueue is not set up for devices", message, [], remedies)


def _build_unsupported_cause(template: ResourceClaimTemplate, fields: list[str]) -> Cause:
    fields_text = format_quoted_list(fields)
    message = f'The {_TEMPLATE_KIND} "{template.name}" uses {fields_text}, which this Kueue does not support.'
    remedy = build_resubmit_remedy(f"with a claim template without {fields_text}")
    objects = [build_record_ref(template)]
    return build_cause("device-claim-unsupported", "submitter", _UNSUPPORTED_HEADLINE, message, objects, [remedy])


def _build_missing_template_cause(store: ObjectStore, namespace: str, name: str) -> Cause:
    templates = store.list_objects(ResourceClaimTemplate, namespace)
    read_namespaces = store.coverage.namespaces
    gap = store.get_coverage_gap(_TEMPLATE_KIND, name, namespace)
    if gap or not (templates or read_namespaces is None or namespace in read_namespaces):
        command = build_kubectl_command("get", "resourceclaimtemplate", name, namespace=namespace)
        reason = f'The {_TEMPLATE_KIND} "{name}" could not be read ({gap or "its namespace was not read in full"}).'
        return _build_unknown_cause(reason, Remedy("Look at the template.", command))
    close_match = find_close_match(name, [template.name for template in templates])
    message = join_sentences(
        f'Its pods name the {_TEMPLATE_KIND} "{name}", which does not exist in the namespace "{namespace}".',
        close_match and f'Did you mean "{close_match}"?',
    )
    objects = [build_ref(_TEMPLATE_KIND, item, namespace) for item in (name, close_match) if item]
    remedies = [
        build_resubmit_remedy(f'with the template "{close_match}"') if close_match else None,
        Remedy("Create the template. Kueue retries with a backoff of up to 17 minutes."),
    ]
    headline = f'there is no claim template named "{name}"'
    return build_cause("claim-template-missing", "submitter", headline, message, objects, remedies)


def _build_unmapped_cause(store: ObjectStore, template: ResourceClaimTemplate, class_name: str) -> Cause:
    if store.config is ASSUMED_CONFIG:
        return _build_unknown_cause("Kueue's configuration, which maps device classes to quota, was not read.")
    mapped_classes = [name for mapping in store.config.device_mappings for name in mapping.device_classes]
    is_absent = not (store.get_object(DeviceClass, class_name) or store.get_coverage_gap("DeviceClass", class_name))
    close_match = find_close_match(class_name, mapped_classes) if is_absent else None
    message = join_sentences(
        f'The {_TEMPLATE_KIND} "{template.name}" claims the DeviceClass "{class_name}", which is not in Kueue\'s',
        "deviceClassMappings, so Kueue cannot charge it to a quota.",
        is_absent and "There is no such DeviceClass.",
        close_match and f'Did you mean "{close_match}"?',
    )
    objects = [build_ref("DeviceClass", name) for name in (class_name, close_match) if name]
    remedies = [
        build_resubmit_remedy(f'with a claim template for "{close_match}"')
        if close_match
        else _build_config_remedy(store, "Give the queue quota for the class, add it to resources.deviceClassMappings"),
        build_resubmit_remedy("without that claim"),
    ]
    headline = f'Kueue has no quota mapping for the device class "{class_name}"'
    who: Who = "submitter" if close_match else "admin"
    return build_cause(
        "device-class-unmapped", who, headline, message, [*objects, build_record_ref(template)], remedies
    )


def parse_device_rejection(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return the cause for which Kueue has refused the devices of `workload`, if it has."""
    condition = find_condition(workload.conditions, "QuotaReserved")
    if condition is None or condition.reason not in ("Inadmissible", "Misconfigured"):
        return None
    for pattern, code, who, headline in _REJECTION_PATTERNS:
        if match := re.search(pattern, condition.message):
            objects = [build_ref("DeviceClass", name) for name in match.groupdict().values()]
            message = f"When Kueue last looked, {headline}. Kueue says: {condition.message}"
            command = build_touch_command(WORKLOAD_RESOURCE, workload.name, workload.namespace)
            remedy = Remedy("Once that is fixed, this makes Kueue look again.", command)
            if code == "claim-template-missing" and _has_all_templates(store, workload):
                message = "Its claim template exists now. Kueue retries with a backoff of up to 17 minutes."
                remedy = Remedy("Make Kueue look again now.", command)
                return build_cause("awaiting-kueue", "nobody", "Kueue has yet to retry it", message, [], [remedy])
            return build_cause(code, who, headline, message, objects, [remedy])
    return None


def _has_all_templates(store: ObjectStore, workload: Workload) -> bool:
    names = [name for pod_set in workload.pod_sets for name in pod_set.spec.claim_templates]
    return bool(names) and all(store.get_object(ResourceClaimTemplate, name, workload.namespace) for name in names)


def uses_devices(store: ObjectStore, spec: PodSpec) -> bool:
    """Return whether Kueue may charge `spec` for devices. Unread DeviceClasses may serve any extended resource."""
    if spec.has_resource_claims or get_extended_requests(store, spec):
        return True
    return bool(store.config.device_mappings and store.get_coverage_gap("DeviceClass"))


def check_mapped_resources(store: ObjectStore, queue: ClusterQueue, requests: ResourceList) -> Cause | None:
    """Return an `unknown` cause if unread DeviceClasses may rename every request that `queue` does not cover."""
    covered = {resource for group in queue.groups for resource in group.resources}
    mapped = [mapping.resource for mapping in store.config.device_mappings if mapping.resource in covered]
    uncovered = [resource for resource, quantity in requests if quantity and resource not in covered]
    if not (mapped and uncovered and all("/" in resource for resource in uncovered)):
        return None
    if not ((gap := store.get_coverage_gap("DeviceClass")) and store.has_feature(Feature.DRA_EXTENDED_RESOURCES)):
        return None
    message = (
        f'The ClusterQueue "{queue.name}" has no quota for {format_quoted_list(uncovered, "or")}, but Kueue may charge '
        f"that as {format_quoted_list(mapped, 'or')} (deviceClassMappings). DeviceClasses could not be read ({gap})."
    )
    return build_cause(
        "unknown", "nobody", "the quota for its devices is not known", message, [build_record_ref(queue)]
    )
