"""The request that the benchmark times for each URL name. A test fails when a route is in none of these tables."""

# The fields in braces come from one pending job of the longest queue: see `InterfaceBenchmarks`.
_JOB = "{namespace}/job/{name}"
_LOCAL_QUEUE = "{namespace}/batch"

# The goal of these is that of a list page.
PAGES = {
    "home": "/",
    "jobs": "/jobs/",
    "sweep": "/jobs/{namespace}/sweep/?name={sweep}",
    "job": f"/jobs/{_JOB}/",
    "job-nodes": f"/jobs/{_JOB}/nodes/",
    "queues": "/queues/",
    "cluster-queue": "/queues/{queue}/",
    "local-queue": f"/queues/{_LOCAL_QUEUE}/",
    "capacity": "/capacity/",
    "capacity-summary": "/capacity/summary/",
    "node-map": "/capacity/nodes/{flavor}/",
    "queue-editor": "/what-if/{queue}/",
    "clusters": "/clusters/",
    "usage": "/usage/",
    "check": "/check/",
    "classes": "/classes/",
    "console": "/console/",
    "console-audit": "/console/audit/",
    "notifications": "/notifications/",
    "status": "/status/",
    "metrics": "/metrics",
    "healthz": "/healthz",
    "readyz": "/readyz",
    "api-document": "/api/v1/openapi.json",
    "api-docs": "/api/v1/docs",
    "api:list_jobs": "/api/v1/jobs",
    "api:get_job": f"/api/v1/jobs/{_JOB}",
    "api:get_admissions": f"/api/v1/jobs/{_JOB}/admissions",
    "api:get_timeline": f"/api/v1/jobs/{_JOB}/timeline",
    "api:list_events": "/api/v1/events",
    "api:list_cluster_queues": "/api/v1/queues",
    "api:get_cluster_queue": "/api/v1/queues/{queue}",
    "api:get_cluster_queue_history": "/api/v1/queues/{queue}/history",
    "api:get_cluster_queue_moment": "/api/v1/queues/{queue}/moment?at=1h",
    "api:list_cohorts": "/api/v1/cohorts",
    "api:list_local_queues": "/api/v1/local-queues",
    "api:get_local_queue": f"/api/v1/local-queues/{_LOCAL_QUEUE}",
    "api:get_local_queue_history": f"/api/v1/local-queues/{_LOCAL_QUEUE}/history",
    "api:get_local_queue_moment": f"/api/v1/local-queues/{_LOCAL_QUEUE}/moment?at=1h",
    "api:list_capacity": "/api/v1/capacity?namespace={namespace}",
    "api:get_usage": "/api/v1/usage",
    "api:get_long_holders": "/api/v1/usage/long-holders",
    "api:list_clusters": "/api/v1/clusters",
    "api:list_worker_quotas": "/api/v1/worker-quotas",
    "api:list_triage_groups": "/api/v1/triage",
    "api:list_findings": "/api/v1/findings",
    "api:list_priority_classes": "/api/v1/priority-classes",
    "api:get_status": "/api/v1/status",
    "api:list_audit": "/api/v1/audit",
    "api:export_audit": "/api/v1/audit/export",
}
# The goal of these is that of a check.
SIMULATED_PAGES = {
    "job-alternatives": f"/jobs/{_JOB}/sooner/?asked=1",
    "console-action": "/console/actions/deactivate/?namespace={namespace}&workload={name}",
}
# Each is posted with `dry_run`.
PREVIEWS = {
    "api:create_priority_class": {"name": "urgent", "value": 5000},
    "api:deactivate": {"namespace": "{namespace}", "workload": "{name}"},
    "api:reactivate": {"namespace": "{deactivated_namespace}", "workload": "{deactivated_name}"},
    "api:resume_queue": {"kind": "ClusterQueue", "name": "{queue}"},
    "api:create_local_queue": {"namespace": "{namespace}", "name": "bacth", "cluster_queue": "{queue}"},
    "api:change_queue": {"namespace": "{stray_namespace}", "kind": "Job", "name": "{stray_name}", "queue": "batch"},
    "api:change_priority_class": {
        "namespace": "{namespace}",
        "kind": "Job",
        "name": "{name}",
        "priority_class": "high",
    },
}
TIMED_BY_OTHER_ROWS = {"api:check", "api:export_jobs", "api:create_replay"}
# These read or write a few rows by their keys, whatever the size of the cluster.
UNTIMED = {
    *("sign-in", "sign-out", "openid_connect_login", "openid_connect_callback", "api:api-root"),
    *("console-run", "console-run-cancel", "api:get_run", "api:cancel_unsent_writes", "replay", "api:get_replay"),
    *("subscribe", "unsubscribe", "mail-preference", "claim-messages", "unsubscribe-by-token"),
}

# The arguments of each command, and the kubectl command and speedup that give its goal.
_DESCRIBE, _LIST = "describe job {name} -n {namespace}", "get workloads -A"
COMMANDS = {
    "explain": [
        ("job/{name} -n {namespace}", _DESCRIBE, 1 / 15),
        ("job/{stray_name} -n {stray_namespace}", _DESCRIBE, 1 / 15),
        ("job/{name} -n {namespace} --server {url}", _DESCRIBE, 1 / 15),
    ],
    "check": [("-f {directory}/job.json", _DESCRIBE, 1 / 15), ("-f {directory}/blocked-job.json", _DESCRIBE, 1 / 15)],
    "capacity": [("-n {namespace} --server {url}", _DESCRIBE, 1 / 15)],
    "usage": [("--server {url}", _DESCRIBE, 1 / 15)],
    "snapshot": [("{directory}/snapshot.json", "get jobs,workloads,pods -A -o json", 1)],
    "backup": [("{directory}/backup.gz", _LIST, 1)],
}
UNTIMED_COMMANDS = {"serve", "restore", "notify-test"}  # `serve` is the row `sync`
