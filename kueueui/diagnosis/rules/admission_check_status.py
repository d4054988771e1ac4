"""Predicts what Kueue's own AdmissionCheck controllers will report."""

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.base import Condition, Record
from kueueui.records.jobs import Workload
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER, MultiKueueCluster, MultiKueueConfig
from kueueui.records.queues import PROVISIONING_CONTROLLER, AdmissionCheck, ProvisioningRequestConfig

PROVISIONING_CONFIG_KIND = "ProvisioningRequestConfig"
PARAMETER_KINDS = {PROVISIONING_CONTROLLER: PROVISIONING_CONFIG_KIND, MULTIKUEUE_CONTROLLER: "MultiKueueConfig"}
_ACTIVE = Condition("Active", True)


def get_active_condition(store: ObjectStore, check: AdmissionCheck) -> Condition | None:
    """Return the Active condition that `check` has or would get. Its status is None if that cannot be determined."""
    if check.active or check.created_at:
        return check.active
    kind, name = PARAMETER_KINDS.get(check.controller), check.parameters_name
    if not kind:
        return _predict_external_status(store, check)
    if check.parameters_kind != kind:
        return Condition("Active", False, message=f"spec.parameters must name a {kind}.")
    config = store.get_object(Record, name, kind=kind)
    if isinstance(config, MultiKueueConfig):
        return _predict_multikueue_status(store, config)
    if isinstance(config, ProvisioningRequestConfig):
        return _ACTIVE
    if gap := _get_gap(store, kind, name):
        return Condition("Active", None, message=f'It needs the {kind} "{name}", which could not be read ({gap}).')
    return Condition("Active", False, message=f'The {kind} "{name}" does not exist.')


def _predict_external_status(store: ObjectStore, check: AdmissionCheck) -> Condition:
    """Only the check's own controller activates it, so the evidence is an active check with the same spec."""
    same_spec_checks = (other for other in store.list_objects(AdmissionCheck) if other.spec == check.spec)
    if any(other.active and other.active.status for other in same_spec_checks):
        return _ACTIVE
    return Condition("Active", None, message=f'That depends on the controller "{check.controller}".')


def _get_gap(store: ObjectStore, kind: str, name: str = "") -> str:
    """The mirror does not report a failure to read MultiKueue's kinds, so their total absence proves nothing."""
    is_absent = kind != PROVISIONING_CONFIG_KIND and not store.list_objects(Record, kind=kind)
    return store.get_reference_gap(kind, name) or ("none was read" if is_absent else "")


def _predict_multikueue_status(store: ObjectStore, config: MultiKueueConfig) -> Condition:
    """One usable worker suffices."""
    workers = [worker for name in config.clusters if (worker := store.get_object(MultiKueueCluster, name))]
    if any(worker.active and worker.active.status for worker in workers):
        return _ACTIVE
    if any(not worker.active for worker in workers):
        return Condition("Active", None, message="That depends on whether it can connect to a new worker.")
    if gap := _get_gap(store, "MultiKueueCluster"):
        return Condition("Active", None, message=f"Its MultiKueueClusters could not be read ({gap}).")
    return Condition("Active", False, message="None of its MultiKueueClusters exists and is active.")


def passes_at_once(store: ObjectStore, check_name: str, workload: Workload) -> bool:
    """Kueue creates no ProvisioningRequest for a Workload that requests none of the managed resources."""
    check = store.get_object(AdmissionCheck, check_name)
    config = check and find_provisioning_config(store, check)
    if not (config and config.managed_resources):
        return False
    specs = (pod_set.spec for pod_set in workload.pod_sets if pod_set.count)
    containers = (container for spec in specs for container in spec.containers + spec.init_containers)
    return not any(name in config.managed_resources for item in containers for name, _ in item.requests + item.limits)


def find_provisioning_config(store: ObjectStore, check: AdmissionCheck) -> ProvisioningRequestConfig | None:
    if check.parameters_kind != PROVISIONING_CONFIG_KIND:
        return None
    return store.get_object(ProvisioningRequestConfig, check.parameters_name)
