"""The registry of built-in job kinds. The kind table and the normalizer table are both derived from it."""

from kueueui.cluster.integrations import apps, appwrapper, batch, jobset, kubeflow, pod, ray, spark, trainer
from kueueui.cluster.integrations.base import Integration

# /api/v1/status and snapshot headers list the kinds in this order.
INTEGRATIONS: tuple[Integration, ...] = (
    batch.JOB,
    *pod.INTEGRATIONS,
    *jobset.INTEGRATIONS,
    *kubeflow.INTEGRATIONS,
    *ray.INTEGRATIONS,
    *appwrapper.INTEGRATIONS,
    *trainer.INTEGRATIONS,
    *spark.INTEGRATIONS,
    *apps.INTEGRATIONS,
    batch.CRON_JOB,
)
PARENT_KIND_NAMES = tuple(integration.kind.name for integration in INTEGRATIONS if integration.kind.is_parent)
