"""Accessibility, layout and client-side behaviour of the pages, in Chromium."""

import json

from django.urls import get_resolver, resolve
from playwright.sync_api import expect

from tests import builders
from tests.browser.helpers import find_overflows, find_page_violations, open_as_operator


def iter_job_paths(dashboard, *queries):
    for query in queries:
        job = dashboard.get(f"/api/v1/jobs?page_size=1&{query}").json()["results"][0]
        yield f"/jobs/{job['namespace']}/{job['kind'].lower()}/{job['name']}/"


def test_pages_have_no_serious_accessibility_or_layout_violations(page, sample_dashboard):
    queue = sample_dashboard.get("/api/v1/jobs?cause=behind-queue-head&state=waiting").json()["results"][0]
    pending_jobs = sample_dashboard.get("/api/v1/jobs?state=waiting").json()["results"]
    sweep_job = next(job for job in pending_jobs if job["sweep"] and job["owner"])
    sweep_path = "/jobs/{namespace}/sweep/?name={sweep}&owner={owner}".format_map(sweep_job)
    paths = [
        *(
            "/",
            "/?q=train",
            "/jobs/?kind=job&first_cause=quota-in-use",
            "/classes/",
            "/clusters/",
            "/status/",
            "/check/",
        ),
        *iter_job_paths(
            sample_dashboard, "cause=cluster-queue-stopped", "cause=behind-queue-head&state=waiting", "state=running"
        ),
        *("/jobs/?group=sweep", sweep_path, "/notifications/"),
        *("/queues/", f"/queues/{queue['cluster_queue']}/", f"/queues/{queue['namespace']}/{queue['local_queue']}/"),
        *("/usage/?by=namespace&by=owner", f"/queues/{queue['cluster_queue']}/?from=3d&at=1d"),
        *(
            "/capacity/",
            f"/what-if/{queue['cluster_queue']}/",
            f"/replays/{sample_dashboard.post('/api/v1/replays?period=1d').json()['id']}/",
            f"/capacity/?namespace={queue['namespace']}",
            f"/capacity/nodes/{queue['quota'][0]['flavor']}/",
        ),
        f"/jobs/{queue['namespace']}/{queue['kind'].lower()}/{queue['name']}/nodes/",
        *(
            "/console/",
            "/console/audit/",
            "/console/actions/create-priority-class/?kind=WorkloadPriorityClass&name=low",
        ),
    ]
    page.goto(sample_dashboard.url)
    violations = find_page_violations(page)  # the sign-in page
    for path in paths:
        open_as_operator(page, sample_dashboard, path)
        expect(page.get_by_text("This is a sample cluster")).to_be_visible()
        page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
        violations += find_page_violations(page)
    assert not violations
    visited_names = {resolve(path.partition("?")[0]).url_name for path in paths}
    url_names = {name for name in get_resolver("kueueui.web.urls").reverse_dict if isinstance(name, str)}
    # These take only POST requests, or have their page checked in test_notifications.py.
    url_names -= {"subscribe", "unsubscribe", "mail-preference", "claim-messages", "unsubscribe-by-token"}
    # job-alternatives and capacity-summary are fragments, and test_workflows.py covers a run's page.
    assert url_names - visited_names <= {"job-alternatives", "capacity-summary", "console-run", "console-run-cancel"}


def test_maximum_length_names_cause_no_overflow(page, serve, tmp_path):
    namespace, queue, cluster_queue, flavor, missing_class = (letter * 63 for letter in "nqpfm")
    placement = {"namespace": namespace, "queue": queue}
    objects = [
        *(
            builders.build_object("Namespace", namespace),
            builders.build_flavor(flavor),
            builders.build_local_queue(queue, cluster_queue, namespace),
            builders.build_config(),
        ),
        builders.build_cluster_queue(
            cluster_queue, builders.build_resource_group(**{flavor: {"cpu": 1}}), cohortName="c" * 63
        ),
        builders.build_object("WorkloadPriorityClass", "w" * 63, value=1),
        builders.build_admitted_workload(
            "h" * 63, cluster_queue, flavor, spec={"queueName": queue}, meta={"namespace": namespace}, cpu=1
        ),
        *(
            builders.build_workload(letter * 63, labels={"sweep": "s" * 63, "user": "u" * 63}, **placement)
            for letter in "ab"
        ),
        builders.build_job("j" * 63, labels={builders.KUEUE_PREFIX + "priority-class": missing_class}, **placement),
    ]
    (tmp_path / "long.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    dashboard = serve("--from", tmp_path / "long.json")
    violations = []
    for path in (
        *("/", "/?q=jjj", "/jobs/", "/classes/", "/console/", "/queues/", f"/queues/{cluster_queue}/"),
        *iter_job_paths(dashboard, "kind=job", "q=bbb"),
        f"/queues/{namespace}/{queue}/",
        *("/jobs/?group=sweep", f"/jobs/{namespace}/sweep/?name={'s' * 63}&owner={'u' * 63}"),
        f"/console/actions/create-priority-class/?kind=WorkloadPriorityClass&name={missing_class}",
    ):
        open_as_operator(page, dashboard, path)
        violations += find_overflows(page)
    assert not violations


def test_job_filters_update_url_and_back_navigation_restores_them(page, sample_dashboard):
    open_as_operator(page, sample_dashboard, "/jobs/?state=blocked")
    rows = page.locator("#jobs tbody tr")
    initial_row_count = rows.count()
    page.locator("[name=cause]").select_option("local-queue-stopped")
    expect(rows).to_have_count(1)
    expect(page).to_have_url(f"{sample_dashboard.url}/jobs/?cause=local-queue-stopped&state=blocked")
    page.locator("[name=namespace]").press_sequentially("nowhere")
    expect(page.get_by_text("No job matches")).to_be_visible()
    expect(page.locator("[name=namespace]")).to_be_focused()
    page.go_back()
    expect(rows).to_have_count(1)
    expect(page.locator("[name=namespace]")).to_have_value("")
    page.go_back()
    expect(rows).to_have_count(initial_row_count)
    expect(page.locator("[name=cause]")).to_have_value("")


def test_waiting_job_shows_estimate_and_loads_alternatives(page, sample_dashboard):
    waiting = sample_dashboard.get("/api/v1/jobs?state=waiting").json()["results"]
    job = next(job for job in waiting if job["start_estimate"])
    with page.expect_response("**/sooner/") as fragment:
        open_as_operator(page, sample_dashboard, f"/jobs/{job['namespace']}/{job['kind'].lower()}/{job['name']}/")
    assert fragment.value.ok
    expect(page.locator("#estimate")).to_contain_text("Its start is likely in")


def test_action_preview_updates_on_input(page, sample_dashboard):
    open_as_operator(page, sample_dashboard, "/console/actions/create-priority-class/?name=example")
    for value in ("7", "42"):
        page.locator("[name=value]").fill(value)
        expect(page.locator("#preview")).to_contain_text(f"with the value {value}")
    expect(page.locator("[name=value]")).to_be_focused()
    expect(page.locator("#preview")).to_have_count(1)


def test_theme_toggle_tooltips_and_search_shortcut(page, sample_dashboard):
    open_as_operator(page, sample_dashboard, next(iter_job_paths(sample_dashboard, "state=waiting")))
    background_expression = "getComputedStyle(document.body).backgroundColor"
    light_background = page.evaluate(background_expression)
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    assert page.evaluate(background_expression) != light_background
    page.locator("#aside .term", has_text="ClusterQueue").focus()
    expect(page.locator("#tooltip")).to_contain_text("wait and share quota")
    submitted_time = page.locator("#verdict time").first
    submitted_time.hover()
    assert submitted_time.get_attribute("datetime")[:4] in submitted_time.get_attribute("title")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_chart_values_are_reached_by_keyboard_and_pointer(page, sample_dashboard):
    queue = sample_dashboard.get("/api/v1/jobs?cause=behind-queue-head&state=waiting").json()["results"][0]
    open_as_operator(page, sample_dashboard, f"/queues/{queue['cluster_queue']}/")
    chart = page.locator(".chart").first
    chart.locator("svg").press("End")
    expect(readout := chart.locator(".readout")).to_contain_text("Nominal quota")
    last_step = readout.locator("b").inner_text()
    page.keyboard.press("ArrowLeft")
    expect(readout.locator("b")).not_to_have_text(last_step)
    chart.locator("svg").click()
    readout.get_by_role("link", name="List the jobs then").click()
    expect(page.locator("#past-holders a").first).to_be_visible()
