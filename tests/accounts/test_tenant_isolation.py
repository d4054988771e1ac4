"""Tests of tenant isolation for every route in the URLconf, with the shipped roles and an API server's RBAC.

A new route is covered automatically. If it has new path parameters, add values for them to `list_path_values`.
"""

import csv
import html
import io
import re
from types import SimpleNamespace
from urllib.parse import urlencode
from uuid import uuid4

import pytest
from django.urls import URLResolver, get_resolver

from kueueui.actions.action_request import ACTIONS
from kueueui.records.base import QUEUE_LABEL
from tests.accounts.tenants import (
    CLUSTER_QUEUE,
    OTHER_PREFIX,
    OWN_PREFIX,
    STRICT_CLUSTER_QUEUE,
    Tenant,
    create_competing_tenants,
)
from tests.harness import build_rbac_rule, wait_until

KUEUE_GROUP = "kueue.x-k8s.io"
MISSING_PREFIX = "xxabsent"
PUBLIC_ROUTES = {"healthz", "readyz", "sign-in/", "sign-in/oidc/", "sign-in/oidc/callback/", "sign-out/"}
PUBLIC_ROUTES |= {"notifications/stop/<token>/"}
ADMIN_ROUTES = {"metrics", "capacity/nodes/<flavor_name>/", "what-if/<name>/", "replays/<int:replay_id>/"}
JOB_NAMES = ("waiting", "holder", "classless", "preempted", "follower", "head")
QUERY_STRINGS = {
    "": ["?q=waiting", "?all=blocked"],
    "jobs/": [
        "?deleted=include&sort=name",
        "?group=sweep",
        "?cause=workload-priority-class-missing",
        f"?queue={CLUSTER_QUEUE}",
    ],
    "api/v1/usage": ["?by=queue,owner,namespace", "?format=csv&table=idle"],
    "queues/<name>/": ["?at=0m&from=1h"],
    "api/v1/export": ["?format=csv", "?format=ndjson"],
    "api/v1/audit/export": ["?format=csv", "?format=ndjson"],
    "console/actions/<slug:name>/": ["?first_cause=workload-priority-class-missing", "?first_cause=deactivated"],
}


def list_routes(patterns=None, prefix=""):
    for pattern in get_resolver().url_patterns if patterns is None else patterns:
        route = prefix + str(pattern.pattern).removeprefix("^")
        yield from list_routes(pattern.url_patterns, route) if isinstance(pattern, URLResolver) else [route]


ROUTES = list(list_routes())


def list_path_values(route, prefix, env):
    names = tuple(re.findall(r"<(?:\w+:)?(\w+)>", route))
    if names == ("name",):
        return [(name,) for name in (ACTIONS if "actions" in route else (CLUSTER_QUEUE, STRICT_CLUSTER_QUEUE))]
    return {
        (): [()],
        ("namespace", "kind", "name"): [(f"{prefix}-space", "job", f"{prefix}-{job}") for job in JOB_NAMES],
        ("namespace", "name"): [(f"{prefix}-space", f"{prefix}-{queue}") for queue in ("queue", "strict", "dangling")],
        ("namespace",): [(f"{prefix}-space",)],
        ("flavor_name",): [("plain",)],
        ("replay_id",): [(env.replay_id,)],
        ("id",): [(env.replay_id,)],
        ("token",): [("1.invalid",)],
        ("run_id",): [(env.run_ids.get(prefix) or str(uuid4()),)],
    }[names]


def build_urls(route, prefix, env):
    for values in list_path_values(route, prefix, env):
        path = "/" + re.sub(r"<[^>]+>", "{}", route).format(*values)
        path += "?name=tuning" if route.endswith("/sweep/") else ""
        yield from (path + query for query in ["", *QUERY_STRINGS.get(route, ())])


def build_action_parameters(prefix):
    """Return valid parameters for each action, targeting the objects of the tenant with `prefix`."""
    in_namespace = {"namespace": f"{prefix}-space"}
    job = in_namespace | {"kind": "Job", "name": f"{prefix}-classless"}
    return {
        "create-priority-class": {"kind": "WorkloadPriorityClass", "name": "shared-class", "value": 1},
        "reactivate": in_namespace | {"workload": f"{prefix}-inactive-workload"},
        "deactivate": in_namespace | {"workload": f"{prefix}-holder-workload"},
        "resume-queue": in_namespace | {"kind": "LocalQueue", "name": f"{prefix}-queue"},
        "create-local-queue": in_namespace | {"name": f"{prefix}-new", "cluster_queue": CLUSTER_QUEUE},
        "change-queue": job | {"queue": f"{prefix}-strict"},
        "change-priority-class": job | {"priority_class": "high"},
    }


def build_job_manifest(prefix):
    tenant = SimpleNamespace(prefix=prefix)
    metadata = {"name": "candidate", "namespace": f"{prefix}-space", "labels": {QUEUE_LABEL: f"{prefix}-queue"}}
    spec = {"template": Tenant.build_pod_template(tenant, 3)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def env(module_start_cluster, module_serve):
    cluster = module_start_cluster()
    own_tenant, other_tenant = create_competing_tenants(cluster)
    cluster.bind_shipped_roles("dashboard", "read", "events", "actions")
    read_rule = build_rbac_rule("get list", "workloads localqueues", KUEUE_GROUP)
    cluster.grant_rules(
        "submitter", read_rule, build_rbac_rule("patch", "jobs", "batch"), namespace=own_tenant.namespace
    )
    cluster.grant_rules(
        "teammate",
        build_rbac_rule("*", "*", KUEUE_GROUP),
        build_rbac_rule("*", "jobs", "batch"),
        namespace=own_tenant.namespace,
    )
    cluster.grant_rules("teammate", build_rbac_rule("create", "workloadpriorityclasses", KUEUE_GROUP))
    cluster.grant_rules("viewer", read_rule)
    dashboard = module_serve("--kubeconfig", cluster.write_kubeconfig("dashboard"))

    def send_request(user, path, method="GET", **options):
        response = dashboard.request(method, path, token=cluster.tokens.get(user), **options)
        response.searchable_text = html.unescape(f"{response.headers} {response.text}")
        return response

    run_ids = {}
    for tenant in (own_tenant, other_tenant):
        parameters = {"namespace": tenant.namespace, "name": f"{tenant.prefix}-created", "cluster_queue": CLUSTER_QUEUE}
        run_ids[tenant.prefix] = send_request(
            "admin", "/api/v1/actions/create-local-queue", "POST", json=parameters
        ).json()["id"]
    return SimpleNamespace(
        cluster=cluster,
        dashboard=dashboard,
        send_request=send_request,
        run_ids=run_ids,
        replay_id=send_request("admin", "/api/v1/replays", "POST").json()["id"],
        own_tenant=own_tenant,
        other_tenant=other_tenant,
    )


def find_leaks(response, *terms):
    return [
        match for term in terms for match in re.findall(f".{{0,80}}{term}.{{0,40}}", response.searchable_text, re.I)
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_route_serves_no_data_without_credentials(env, route):
    path = next(build_urls(route, OWN_PREFIX, env))
    for method in ("GET", "POST"):
        response = env.send_request("nobody", path, method)
        if route in PUBLIC_ROUTES:
            assert find_leaks(response, OWN_PREFIX, OTHER_PREFIX, CLUSTER_QUEUE) == []
        elif route.startswith(("api/", "metrics")):
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
        else:
            assert (response.status_code, response.text) == (302, "")
            assert response.headers["Location"].startswith("/sign-in/")


@pytest.mark.parametrize("route", ROUTES)
def test_route_shows_own_tenant_to_submitter_and_all_to_admin(env, route):
    bodies = {"submitter": "", "admin": ""}
    for path in build_urls(route, OWN_PREFIX, env):
        submitter, admin = env.send_request("submitter", path), env.send_request("admin", path)
        assert find_leaks(submitter, OTHER_PREFIX) == [], path
        assert submitter.status_code < 500 > admin.status_code, path
        assert admin.status_code not in (401, 403), path
        if route in ADMIN_ROUTES:
            assert submitter.status_code == 403
        elif route == "api/v1/replays/<id>":
            assert (submitter.status_code, admin.status_code) == (404, 200)
        elif "run_id" not in route and "?first_cause" not in path:
            assert submitter.status_code == admin.status_code, path
        bodies["submitter"] += submitter.text
        bodies["admin"] += admin.text
    if "<" not in route and OWN_PREFIX in bodies["submitter"]:
        assert OTHER_PREFIX in bodies["admin"]


@pytest.mark.parametrize("route", ROUTES)
def test_route_shows_no_tenant_names_to_outsider(env, route):
    for path in build_urls(route, MISSING_PREFIX, env):
        response = env.send_request("outsider", path)
        assert find_leaks(response, OWN_PREFIX, OTHER_PREFIX) == [], path
        assert response.status_code < 500


def normalize_response(response, prefix):
    """Return (status, body) without CSRF tokens, timestamps and IDs, and with `prefix` replaced by MISSING_PREFIX."""
    volatile_pattern = (
        r'(?<=value=")\w{64}|(?<=Token": ")\w+|data-[\w-]+="[^"]*"|<time.*?</time>|[0-9a-f-]{36}|\b\w{64}\b'
    )
    return response.status_code, re.sub(volatile_pattern, "", response.text.replace(prefix, MISSING_PREFIX), flags=re.S)


@pytest.mark.parametrize("route", [route for route in ROUTES if "<namespace>" in route or "run_id" in route])
def test_forbidden_object_is_indistinguishable_from_missing_object(env, route):
    forbidden_path, missing_path = (next(build_urls(route, prefix, env)) for prefix in (OTHER_PREFIX, MISSING_PREFIX))
    method = "POST" if "/cancel" in route else "GET"
    assert env.send_request("admin", forbidden_path, method).status_code == (302 if route.endswith("/cancel/") else 200)
    assert env.send_request("admin", missing_path, method).status_code == 404
    for user in ("submitter", "outsider"):
        forbidden = normalize_response(env.send_request(user, forbidden_path, method), OTHER_PREFIX)
        assert forbidden[0] == 404
        assert forbidden == normalize_response(env.send_request(user, missing_path, method), MISSING_PREFIX)


def test_lists_counts_searches_and_exports_match_user_scope(env):
    def list_results(user, path):
        return env.send_request(user, f"/api/v1/{path}").json()["results"]

    all_jobs = {job["name"]: job["state"] for job in list_results("admin", "jobs")}
    own_jobs = {name: state for name, state in all_jobs.items() if OWN_PREFIX in name}
    assert {*own_jobs.values()} == {"blocked", "waiting", "running", "finished"}
    assert len(all_jobs) > len(own_jobs)
    for user, expected in [("submitter", own_jobs), ("outsider", {}), ("viewer", all_jobs)]:
        assert {job["name"] for job in list_results(user, "jobs")} == expected.keys()
        export = io.StringIO(env.send_request(user, "/api/v1/export?format=csv").content.decode("utf-8-sig"))
        assert {row["name"] for row in csv.DictReader(export)} == expected.keys()
        stuck_count = sum(state in ("blocked", "waiting") for state in expected.values())
        assert sum(group["jobs"] for group in list_results(user, "triage")) == stuck_count
    for query in (
        f"q={OTHER_PREFIX}",
        f"namespace={OTHER_PREFIX}-space",
        f"label=team={OTHER_PREFIX}",
        f"queue={OTHER_PREFIX}-queue",
    ):
        assert list_results("admin", f"jobs?{query}") != [] == list_results("submitter", f"jobs?{query}")
    for page in ("/", "/jobs/"):
        for text in ("{}-wait", "{0}-space/{0}-waiting", "{}-waiting-workload"):
            other_tenant_response, missing_response = (
                env.send_request("submitter", f"{page}?q={text.format(prefix)}")
                for prefix in (OTHER_PREFIX, MISSING_PREFIX)
            )
            assert normalize_response(other_tenant_response, OTHER_PREFIX) == normalize_response(
                missing_response, MISSING_PREFIX
            )


@pytest.mark.parametrize("job", ["waiting", "follower"])
def test_other_tenant_job_is_redacted(env, job):
    for path in (
        f"/jobs/{OWN_PREFIX}-space/job/{OWN_PREFIX}-{job}/",
        f"/api/v1/jobs/{OWN_PREFIX}-space/job/{OWN_PREFIX}-{job}",
    ):
        assert "job in another namespace" in env.send_request("submitter", path).text
        assert OTHER_PREFIX in env.send_request("viewer", path).text


def test_manifest_check_is_limited_to_user_scope(env):
    def check_manifest(user, prefix):
        return env.send_request(user, "/api/v1/check", "POST", json=build_job_manifest(prefix))

    assert OTHER_PREFIX in check_manifest("admin", OWN_PREFIX).text
    response = check_manifest("submitter", OWN_PREFIX)
    assert (response.status_code, find_leaks(response, OTHER_PREFIX)) == (200, [])
    page = env.send_request("submitter", "/check/", "POST", data={"manifest": response.request.body})
    assert ("Would wait" in page.text, find_leaks(page, OTHER_PREFIX)) == (True, [])
    assert check_manifest("submitter", OTHER_PREFIX).status_code == 403
    assert normalize_response(check_manifest("submitter", OTHER_PREFIX), OTHER_PREFIX) == normalize_response(
        check_manifest("submitter", MISSING_PREFIX), MISSING_PREFIX
    )
    enlarged_queue = env.cluster.get(env.cluster.build_kueue_object("ClusterQueue", CLUSTER_QUEUE))
    enlarged_queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["nominalQuota"] = "400"
    assert OTHER_PREFIX in env.send_request("admin", "/api/v1/check", "POST", json=enlarged_queue).text
    assert find_leaks(env.send_request("submitter", "/api/v1/check", "POST", json=enlarged_queue), OTHER_PREFIX) == []


@pytest.mark.parametrize("action", ACTIONS)
def test_action_is_limited_to_user_permissions(env, action):
    def preview_action(user, prefix):
        parameters = build_action_parameters(prefix)[action]
        api = env.send_request(user, f"/api/v1/actions/{action}?dry_run=true", "POST", json=parameters)
        page = env.send_request(user, f"/console/actions/{action}/?{urlencode(parameters)}")
        assert api.status_code == page.status_code, (user, prefix, api.text)
        if prefix == OWN_PREFIX and user in ("submitter", "teammate"):
            assert find_leaks(api, OTHER_PREFIX) == find_leaks(page, OTHER_PREFIX) == []
        return normalize_response(api, prefix)

    def apply_action(user, prefix):
        return env.send_request(
            user, f"/api/v1/actions/{action}", "POST", json=build_action_parameters(prefix)[action]
        ).status_code

    assert preview_action("admin", OWN_PREFIX)[0] == preview_action("teammate", OWN_PREFIX)[0] == 200
    assert preview_action("submitter", OWN_PREFIX)[0] == (200 if action.startswith("change-") else 403)
    assert preview_action("viewer", OWN_PREFIX)[0] == apply_action("viewer", OWN_PREFIX) == 403
    assert apply_action("outsider", OWN_PREFIX) in (403, 404)
    if "namespace" in build_action_parameters(OWN_PREFIX)[action]:
        assert preview_action("teammate", OTHER_PREFIX) == preview_action("teammate", MISSING_PREFIX)
        assert apply_action("teammate", OTHER_PREFIX) == apply_action("teammate", MISSING_PREFIX) in (403, 404)


def test_warning_events_do_not_name_other_tenant(env):
    def list_event_reasons():
        events = env.cluster.list_objects("v1", "Event", env.own_tenant.namespace, fieldSelector="source=kueueui")
        assert OTHER_PREFIX not in str(events)
        return {event["reason"] for event in events}

    wait_until(lambda: list_event_reasons() >= {"BehindQueueHead", "WorkloadPriorityClassNotFound"}, timeout=60)


def test_recreated_namespace_inherits_no_history(env):
    cluster, prefix = env.cluster, "wwreused"
    previous_tenant = Tenant(cluster, prefix)
    job = previous_tenant.create_job("waiting", priority_class="previous-secret")
    path = f"/api/v1/jobs/{previous_tenant.namespace}/job/{prefix}-waiting"
    wait_until(lambda: env.send_request("admin", path).ok)
    parameters = {"namespace": previous_tenant.namespace, "name": "previous-secret", "cluster_queue": CLUSTER_QUEUE}
    env.run_ids[prefix] = env.send_request(
        "admin", "/api/v1/actions/create-local-queue", "POST", json=parameters
    ).json()["id"]
    for manifest in (
        job,
        *cluster.list_objects(
            cluster.build_kueue_object("LocalQueue", "")["apiVersion"], "LocalQueue", previous_tenant.namespace
        ),
    ):
        cluster.delete(manifest)
    cluster.delete({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": previous_tenant.namespace}})
    wait_until(lambda: env.send_request("admin", path).json()["deleted_at"])

    new_user = cluster.create_user()
    new_job = Tenant(cluster, prefix).create_job("fresh", priority_class="high")
    cluster.grant_rules(
        new_user, build_rbac_rule("list", "workloads", KUEUE_GROUP), namespace=previous_tenant.namespace
    )
    wait_until(lambda: env.send_request(new_user, path.replace("waiting", "fresh")).ok)
    assert "previous-secret" in env.send_request("admin", f"{path}/timeline").text
    assert env.send_request(new_user, path).status_code == 404
    for route in ROUTES:
        urls = list(build_urls(route, prefix, env))
        for url in urls[:1] if "kind" in route else urls:
            previous_names = ["previous-secret"] if "<kind>" in route else ["previous-secret", f"{prefix}-waiting"]
            assert find_leaks(env.send_request(new_user, url), *previous_names) == [], url
    cluster.delete(new_job)
    wait_until(lambda: env.send_request("admin", path.replace("waiting", "fresh")).json()["deleted_at"])
