"""Writes jobs to a real API server as Kueue would, and reads their history from a running dashboard."""

from datetime import datetime

from tests.verdicts.lifecycle import JobObjects


def get_job_resource(dashboard, namespace, name, suffix=""):
    response = dashboard.get(f"/api/v1/jobs/{namespace}/job/{name}{suffix}")
    assert response.ok, name
    return response.json()


class LiveJob(JobObjects):
    """A Job and its Workload in `cluster`, where no controller runs."""

    def __init__(self, cluster, namespace, name, **options):
        super().__init__(name, 0, namespace=namespace, **options)
        self._cluster = cluster
        for pod_set in (self.job["spec"], *self.workload["spec"]["podSets"]):
            pod_set["template"]["spec"]["restartPolicy"] = "Never"
        for item in self:
            del item["metadata"]["uid"], item["metadata"]["creationTimestamp"]
            item["metadata"] = cluster.create(item | {"status": {}})["metadata"]
            self.workload["metadata"]["ownerReferences"][0]["uid"] = self.job["metadata"]["uid"]
        self.created_at = datetime.fromisoformat(self.job["metadata"]["creationTimestamp"]).timestamp()

    def save_workload(self):
        self._cluster.set_status(self.workload, self.workload["status"])
        return self

    def delete(self):
        for item in self:
            self._cluster.delete(item)
