"""Restores the parts of a recorded situation that its recording lacks."""

from tests.harness.crds import build_crd, build_job_crds
from tests.harness.policies import build_policy


def build_unsuspend_policy(namespace):
    denied = "oldObject != null && oldObject.spec.suspend && !object.spec.suspend"
    return build_policy(f"keep-suspended-{namespace}", namespace, "batch", "jobs", denied)


def add_unrecorded_objects(objects, problems):
    """Return `objects` with the CRDs, policies and ServiceAccounts that `problems` need, and kube-apiserver's flags."""
    objects, flags = list(objects), []
    crds = [*build_job_crds(), *(item for item in objects if item["kind"] == "CustomResourceDefinition")]
    known_kinds = {crd["spec"]["names"]["kind"] for crd in crds}
    types = {(item["apiVersion"], item["kind"]) for item in objects}
    # Kueue's provisioning checks are active only if that kind is served.
    if any(kind == "ProvisioningRequestConfig" for _, kind in types):
        types.add(("autoscaling.x-k8s.io/v1", "ProvisioningRequest"))
    for api_version, kind in types:
        if ".x-k8s.io/" in api_version and not api_version.startswith("kueue.") and kind not in known_kinds:
            objects.append(build_crd(api_version, kind))
    for job, problem in problems:
        if problem.code == "admitted-not-started":
            objects += build_unsuspend_policy(job.namespace)
        if any(ref.kind == "ServiceAccount" for ref in problem.objects):
            flags = ["--enable-admission-plugins=ServiceAccount"]
    namespaces = [item["metadata"]["name"] for item in objects if flags and item["kind"] == "Namespace"]
    for namespace in namespaces:
        objects.append(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": namespace}}
        )
    return objects, flags


def disown_workload(cluster, job):
    """Remove the owner reference from the Workload that Kueue has made for the batch Job `job`."""
    owner = cluster.get(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": job.name, "namespace": job.namespace}}
    )
    cluster.patch(cluster.wait_for_workload(owner, Admitted=True), {"metadata": {"ownerReferences": None}})
