"""End-to-end test of Warning events, with a dashboard process, an API server and kubectl."""

from tests.harness import wait_until

REASON = "WorkloadPriorityClassNotFound"
NAMESPACE = "genomics-dev"


def test_kubectl_describe_shows_one_event_across_restart(start_cluster, serve):
    cluster = start_cluster(recording="defaults")
    cluster.bind_shipped_roles("dashboard", "read", "events")
    env = {"KUEUEUI_PUBLIC_URL": "http://why.example.org"}
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig("dashboard"), env=env)
    assert "writes Warning events" in dashboard.log

    def list_dashboard_events(namespace=None):
        return cluster.list_objects("v1", "Event", namespace, fieldSelector="source=kueueui")

    (job,) = cluster.list_objects("batch/v1", "Job", NAMESPACE)
    name = job["metadata"]["name"]
    (event,) = wait_until(lambda: list_dashboard_events(NAMESPACE))
    describe_output = cluster.run_kubectl("describe", "job", name, "-n", NAMESPACE).stdout
    assert describe_output.count(REASON) == 1
    assert 'WorkloadPriorityClass "low" not found' in describe_output
    path = f"/jobs/{NAMESPACE}/job/{name}/"
    assert f"See http://why.example.org{path}" in describe_output

    dashboard.stop()
    dashboard.start()
    spec = {"suspend": True, "template": {"spec": job["spec"]["template"]["spec"]}}
    labels = {key: value for key, value in job["metadata"]["labels"].items() if key.startswith("kueue")}
    metadata = {"name": "second", "namespace": NAMESPACE, "labels": labels}
    cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    wait_until(lambda: len(list_dashboard_events(NAMESPACE)) == 2, timeout=60)
    assert event["metadata"]["uid"] in [
        listed_event["metadata"]["uid"] for listed_event in list_dashboard_events(NAMESPACE)
    ]
    assert cluster.get(job) == job

    for listed_event in list_dashboard_events():
        involved = listed_event["involvedObject"]
        verdict = dashboard.get(
            f"/api/v1/jobs/{involved['namespace']}/{involved['kind'].lower()}/{involved['name']}"
        ).json()
        assert verdict["state"] == "blocked"
    assert dashboard.get(path).status_code == 200
