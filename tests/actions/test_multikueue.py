"""Actions that MultiKueue would undo, or that would leave a job unable to run."""

import pytest

from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER, ORIGIN_LABEL
from tests import builders
from tests.actions.environment import build_canary_pod_set
from tests.harness import make_unique_name


@pytest.mark.parametrize("dry_run", [True, False])
def test_action_on_a_dispatched_copy_is_refused(env, dry_run):
    workload = env.create_workload("job-train-1a2b3", labels={ORIGIN_LABEL: "headquarters"})
    env.sync_mirror()
    response = env.admin.submit_action("deactivate", 409, namespace=env.namespace, workload="train", dry_run=dry_run)
    assert 'MultiKueue manager "headquarters"' in response["message"]
    assert env.cluster.get(workload)["spec"].get("active", True)


@pytest.mark.parametrize(
    ("managed_by", "source", "destination"), [(None, "batch", "remote"), (MULTIKUEUE_CONTROLLER, "remote", "batch")]
)
def test_change_queue_across_multikueue_is_refused(env, managed_by, source, destination):
    name, cluster = make_unique_name("remote"), env.cluster
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": name}
    check_spec = {"controllerName": MULTIKUEUE_CONTROLLER, "parameters": parameters}
    env.create_object(cluster.build_kueue_object("AdmissionCheck", name, spec=check_spec))
    spec = env.cluster_queue["spec"] | {"admissionChecksStrategy": {"admissionChecks": [{"name": name}]}}
    env.create_object(cluster.build_kueue_object("ClusterQueue", name, spec=spec))
    env.create_local_queue("remote", clusterQueue=name)
    env.create_local_queue(f"{source}-2", **({"clusterQueue": name} if managed_by else {}))
    job = builders.build_job(pod_set=build_canary_pod_set(), namespace=env.namespace, queue=source)
    job["spec"]["managedBy"] = managed_by
    env.create_object(job)
    env.sync_mirror()
    target = {"namespace": env.namespace, "kind": "Job", "name": "train"}
    response = env.admin.submit_action("change-queue", 409, queue=destination, **target)
    assert f'submit it again in "{destination}"' in response["message"]
    env.admin.submit_action("change-queue", queue=f"{source}-2", **target)
