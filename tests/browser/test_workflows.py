"""End-to-end user workflows in Chromium, against a real API server."""

import re

import pytest
from playwright.sync_api import expect

from tests import builders
from tests.browser.helpers import find_page_violations, open_as_operator, sign_in
from tests.harness import build_rbac_rule, make_unique_name


@pytest.fixture(scope="module")
def cluster(module_start_cluster):
    cluster = module_start_cluster(recording="defaults")
    cluster.bind_shipped_roles("dashboard", "read", "events", "actions")
    return cluster


@pytest.fixture(scope="module")
def dashboard(cluster, module_serve):
    return module_serve("--kubeconfig", cluster.write_kubeconfig("dashboard"))


def get_first_job(dashboard, query):
    return dashboard.get(f"/api/v1/jobs?{query}").json()["results"][0]


def create_job(cluster, namespace, name, priority_class, **requests):
    spec = {"restartPolicy": "Never"}
    job = builders.build_job(
        name,
        builders.build_pod_set(spec=spec, **requests),
        labels={builders.KUEUE_PREFIX + "priority-class": priority_class},
    )
    container = job["spec"]["template"]["spec"]["containers"][0]
    container["resources"]["limits"] = container["resources"]["requests"]
    return cluster.create(
        job | {"metadata": {"name": name, "namespace": namespace, "labels": job["metadata"]["labels"]}}
    )


def test_submitter_finds_remedy_from_pod_name(page, context, cluster, dashboard):
    job = get_first_job(dashboard, "cause=image-pull-failing")
    pod = cluster.list_objects("v1", "Pod", job["namespace"])[0]["metadata"]["name"]
    cluster.grant_rules("submitter", build_rbac_rule("list", "workloads", "kueue.x-k8s.io"), namespace=job["namespace"])
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    sign_in(page, dashboard, cluster.tokens["submitter"])
    expect(page.locator("#stuck li")).to_have_count(1)
    assert not find_page_violations(page)

    page.get_by_role("searchbox").fill(f"pod/{pod}")
    page.locator("#results").get_by_role("link", name=job["name"]).click()
    expect(page.locator("#summary")).to_contain_text("will not run until its submitter acts")
    expect(page.locator("[aria-current=step]")).to_have_text("Pods")
    page.locator("#causes").get_by_role("button", name="Copy").first.click()
    command = next(remedy["command"] for remedy in job["causes"][0]["remedies"] if remedy["command"])
    assert page.evaluate("navigator.clipboard.readText()") == command
    page.get_by_role("button", name="Copy a report").click()
    assert job["summary"] in page.evaluate("navigator.clipboard.readText()")


def test_job_page_update_preserves_focus_selection_and_open_details(page, cluster, dashboard):
    job = get_first_job(dashboard, "culprit=WorkloadPriorityClass//low")
    open_as_operator(page, dashboard, f"/jobs/{job['namespace']}/job/{job['name']}/")
    expect(page.locator("#summary")).to_contain_text('no priority class named "low"')
    page.locator("#labels summary").click()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")

    cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", "low", value=10))
    expect(page.locator("#summary")).not_to_contain_text("no priority class")
    expect(page.locator("#causes")).not_to_contain_text("Priority class missing")
    expect(page.locator("#timeline")).to_contain_text("Blocked: Priority class missing")
    expect(page.locator("#labels")).to_have_attribute("open", "")
    expect(page.locator("#labels summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == job["name"]


def test_admin_fixes_triage_group_through_preview_and_apply(page, cluster, dashboard):
    namespace, name = get_first_job(dashboard, "cause=quota-in-use")["namespace"], make_unique_name("sweeps")
    for number in range(3):
        create_job(cluster, namespace, f"sweep-{number}", name, cpu=1, gpu=1)
    sign_in(page, dashboard, cluster.tokens["admin"])
    group_row = page.get_by_role(
        "row", name=re.compile(f'3 jobs in {namespace} need the missing priority class "{name}"')
    )
    group_row.get_by_role("link", name="Create the class").click()
    expect(page.locator("main")).to_contain_text("sweep-2")
    page.get_by_role("spinbutton").fill("25")
    expect(page.locator("#preview")).to_contain_text("with the value 25")
    page.reload()
    expect(page.locator("#preview")).to_contain_text("with the value 25")
    assert not cluster.exists(cluster.build_kueue_object("WorkloadPriorityClass", name))

    page.locator("#apply").click()
    expect(page.locator("#outcome")).to_contain_text("3")
    assert cluster.get(cluster.build_kueue_object("WorkloadPriorityClass", name))["value"] == 25
    assert not find_page_violations(page)
    page.get_by_role("link", name="Home").click()
    expect(page.locator("#admin")).not_to_contain_text(name)


def test_job_list_update_preserves_scroll_focus_and_typed_text(page, cluster, dashboard):
    namespace = cluster.create_namespace()
    jobs = [create_job(cluster, namespace, f"job-{number:02}", "absent") for number in range(1, 21)]
    open_as_operator(page, dashboard, f"/jobs/?namespace={namespace}&sort=name")
    expect(page.locator("#jobs tbody tr")).to_have_count(20)
    page.get_by_role("searchbox").evaluate("(input) => (input.value = 'half-typed')")
    link = page.get_by_role("link", name="job-15")
    link.focus()
    initial_y = link.bounding_box()["y"]

    create_job(cluster, namespace, "job-00", "absent")
    cluster.delete(jobs[-1])
    expect(page.locator("#jobs tbody tr").first).to_contain_text("job-00")
    expect(page.locator("#jobs tbody tr").last).to_contain_text("job-19")
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(initial_y, abs=2)
    expect(page.get_by_role("searchbox")).to_have_value("half-typed")


def test_hidden_tab_does_not_poll(page, dashboard):
    page.clock.install()
    page.add_init_script("Object.defineProperty(document, 'hidden', { get: () => !window.isVisible })")
    polls = []
    page.on("request", lambda request: "live-stamp" in request.headers and polls.append(request))
    open_as_operator(page, dashboard, "/classes/")
    page.clock.run_for(60_000)
    with page.expect_response("**/classes/"):
        page.evaluate("window.isVisible = true; document.dispatchEvent(new Event('visibilitychange'))")
    assert len(polls) == 1


def test_connection_loss_and_session_expiry_show_banners(page, context, dashboard, console_errors):
    job = get_first_job(dashboard, "state=running")
    open_as_operator(page, dashboard, f"/jobs/{job['namespace']}/{job['kind'].lower()}/{job['name']}/")
    job_url = page.url
    context.set_offline(True)
    expect(page.locator("#disconnected")).to_be_visible()
    expect(page.locator("#summary")).to_have_text("It is running.")
    context.set_offline(False)
    expect(page.locator("#disconnected")).to_be_hidden()

    context.clear_cookies(name=re.compile("session"))
    page.get_by_role("link", name="Sign in again").click()
    page.fill("#token", dashboard.env["KUEUEUI_OPERATOR_TOKEN"])
    page.keyboard.press("Enter")
    expect(page).to_have_url(job_url)
    console_errors.clear()
