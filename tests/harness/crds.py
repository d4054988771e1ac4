"""The custom resources of two Kueue releases, and of two kinds of job."""

from tests.harness.environment import KUEUE_MANIFESTS, MINIMAL_CRDS, NEW_RELEASE
from tests.harness.loading import read_items

KUEUE_GROUP = "kueue.x-k8s.io"

_NAMESPACED = ("LocalQueue", "Workload")
_WITH_STATUS = (*_NAMESPACED, "AdmissionCheck", "ClusterQueue", "MultiKueueCluster")
_KINDS = (*_WITH_STATUS, "Cohort", "MultiKueueConfig", "ResourceFlavor", "Topology", "WorkloadPriorityClass")


def build_crd(api_version: str, kind: str, *, namespaced: bool = True, status: bool = True) -> dict:
    """Build a CRD whose schema accepts any fields."""
    group, version = api_version.split("/")
    name = kind.lower()
    plural = name[:-1] + "ies" if name.endswith("y") else name + "es" if name.endswith("s") else name + "s"
    crd_version = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "subresources": {"status": {}} if status else {},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced" if namespaced else "Cluster",
            "versions": [crd_version],
        },
    }


def get_minor_version(release: str) -> int:
    return int(release.split(".")[1])


def get_kueue_api_version(release: str, kind: str) -> str:
    minor_version = get_minor_version(release)
    if minor_version < {"Cohort": 13, "Topology": 14}.get(kind, 0):
        return f"{KUEUE_GROUP}/v1alpha1"
    return f"{KUEUE_GROUP}/{'v1beta1' if minor_version < 15 else 'v1beta2'}"


def get_kueue_crds(release: str) -> list[dict]:
    """Return Kueue's own CRDs if KUEUE_MANIFESTS has them, or else minimal ones without validation."""
    path = KUEUE_MANIFESTS / release / "crds.json.gz"
    if path.exists() and not MINIMAL_CRDS:
        return [item for item in read_items(path) if item["spec"]["names"]["kind"] in _KINDS]
    return [
        build_crd(
            get_kueue_api_version(release, kind),
            kind,
            namespaced=kind in _NAMESPACED,
            status=kind in _WITH_STATUS or (kind, release) == ("Cohort", NEW_RELEASE),
        )
        for kind in _KINDS
    ]


def build_job_crds() -> list[dict]:
    return [build_crd("jobset.x-k8s.io/v1alpha2", "JobSet"), build_crd("kubeflow.org/v1", "PyTorchJob")]
