"""Creates history in a dashboard that cannot be rebuilt from its cluster."""

from tests.harness import make_unique_name, wait_until

JOB_NAME = "remembered"


def create_job_history(cluster, dashboard, namespace):
    """A job is blocked by a missing class, the operator creates the class, and the job is deleted."""
    class_name = make_unique_name("class")
    labels = {"kueue.x-k8s.io/queue-name": "batch", "kueue.x-k8s.io/priority-class": class_name}
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "runner"}]}
    job = cluster.create(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": JOB_NAME, "namespace": namespace, "labels": labels},
            "spec": {"suspend": True, "template": {"spec": pod}},
        }
    )
    path = f"/api/v1/jobs/{namespace}/job/{JOB_NAME}"
    wait_until(lambda: "workload-priority-class-missing" in dashboard.get(path).text)
    parameters = {"kind": "WorkloadPriorityClass", "name": class_name, "value": 5, "description": "Für später ✓"}
    response = dashboard.post("/api/v1/actions/create-priority-class", json=parameters)
    assert response.ok, response.text
    wait_until(lambda: {entry["result"] for entry in dashboard.get("/api/v1/audit").json()["results"]} == {"done"})
    wait_until(lambda: "workload-priority-class-missing" not in dashboard.get(path).text)
    cluster.delete(job)
    wait_until(lambda: dashboard.get(path).json()["deleted_at"])


def read_job_history(dashboard, namespace):
    """Return the job's timeline and the audit log."""
    paths = f"/api/v1/jobs/{namespace}/job/{JOB_NAME}/timeline", "/api/v1/audit"
    return [dashboard.get(path).json()["results"] for path in paths]
