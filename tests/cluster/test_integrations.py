import subprocess
import sys

import pytest

from kueueui.cluster import kinds
from kueueui.cluster.integrations.registry import INTEGRATIONS
from kueueui.cluster.normalize import normalize_object
from kueueui.records.jobs import Job

JOB_KINDS = [integration.kind for integration in INTEGRATIONS]


def test_registry_defines_each_built_in_job_kind_once():
    assert [kind for kind in kinds.get_all_kinds() if kind.is_job] == JOB_KINDS


@pytest.mark.parametrize("kind", [kind for kind in JOB_KINDS if kind.name != "Pod"], ids=lambda kind: kind.name)
def test_job_record_has_properties_of_its_kind(kind):
    job = normalize_object(kind, b'{"metadata": {"name": "example"}}', f"{kind.group}/v1")
    assert isinstance(job, Job)
    assert (job.framework, job.resource) == (kind.framework, kind.plural)
    assert (job.is_parent, job.queued_unit, job.long_running) == (kind.is_parent, kind.queued_unit, kind.long_running)


@pytest.mark.parametrize(
    ("kind_name", "expected_framework", "expected_unit"),
    [
        ("Job", "batch/job", ""),
        ("Pod", "pod", ""),
        ("TrainJob", "trainer.kubeflow.org/trainjob", ""),
        ("CronJob", "", "Job"),
        ("Deployment", "deployment", "Pod"),
        ("StatefulSet", "statefulset", "PodGroup"),
        ("LeaderWorkerSet", "leaderworkerset.x-k8s.io/leaderworkerset", "PodGroups"),
    ],
)
def test_kind_has_framework_name_and_queued_unit(kind_name, expected_framework, expected_unit):
    kind = kinds.get_kind(kind_name)
    assert (kind.framework, kind.queued_unit) == (expected_framework, expected_unit)


@pytest.mark.parametrize("module", ["kinds", "normalize", "integrations.registry", "integrations.ray"])
def test_kind_table_loads_in_any_import_order(module):
    script = f"import kueueui.cluster.{module}; from kueueui.cluster import kinds; kinds.get_kind('RayJob')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_file_reader_does_not_import_integrations():
    script = "import sys, kueueui.cluster.files; assert 'kueueui.cluster.integrations.registry' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
