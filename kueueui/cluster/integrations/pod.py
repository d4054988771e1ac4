"""Plain Pods. Every framework creates pods, so their schema and normalization are in the shared `pods` modules."""

from kueueui.cluster.integrations.base import Integration, build_job_kind
from kueueui.cluster.normalize.pods import normalize_pod
from kueueui.cluster.schema.pods import Pod

INTEGRATIONS: tuple[Integration, ...] = (
    Integration(build_job_kind("Pod", "", framework="pod", short_names=("po",)), Pod, normalize_pod),
)
