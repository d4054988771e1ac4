"""Form state and the phone layout, in Chromium."""

import json
import re

import pytest
import yaml
from playwright.sync_api import expect

from tests import builders
from tests.browser.helpers import find_overflows, open_as_operator

MIG_RESOURCE = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module")
def dashboard(module_serve, tmp_path_factory):
    group = builders.build_resource_group(standard={"cpu": (8, 4), "memory": "2Ti", MIG_RESOURCE: (7, 3)})
    objects = [
        *(
            builders.build_object("Namespace", "team"),
            builders.build_flavor("standard"),
            builders.build_local_queue(),
            builders.build_config(),
        ),
        builders.build_cluster_queue("pool", group, cohortName="all"),
        *(builders.build_admitted_workload(f"holder-{index}", cpu=1) for index in range(8)),
        builders.build_workload("next", builders.build_pod_set(cpu=1, **{MIG_RESOURCE: 1})),
    ]
    path = tmp_path_factory.mktemp("input") / "cluster.json"
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    return module_serve("--from", path)


def test_export_link_takes_filter_typed_just_before_click(page, dashboard):
    open_as_operator(page, dashboard, "/jobs/?sort=-name")
    with page.expect_download() as download:
        # One task, so that neither the debounce nor a poll can run between the edit and the click.
        page.evaluate("""() => {
            document.querySelector("[name=q]").value = "team/holder";
            document.querySelector("a[href*=ndjson]").click();
        }""")
    names = [json.loads(line)["name"] for line in download.value.path().read_text().splitlines()]
    assert names == [f"holder-{index}" for index in reversed(range(8))]


def test_check_selects_line_of_invalid_field_and_answers_for_other_objects(page, dashboard):
    invalid_job = builders.build_job("invalid", builders.build_pod_set(spec={"nodeselector": {}}))
    invalid_queue = builders.build_cluster_queue("other", queueingStrategy="FIFO")
    open_as_operator(page, dashboard, "/check/")
    page.fill("#manifest", yaml.safe_dump_all([invalid_job, invalid_queue, builders.build_job()]))
    page.get_by_role("button", name="Check", exact=True).click()
    for expected_text in ("did you mean nodeSelector?", "queueingStrategy must be one of", "It would wait"):
        expect(page.locator("#outcome")).to_contain_text(expected_text)
    selection = page.locator("#manifest").evaluate(
        "input => input.value.slice(input.selectionStart, input.selectionEnd)"
    )
    assert selection.strip() == "nodeselector: {}"
    assert not find_overflows(page)


def test_check_page_starts_a_replay_and_keeps_the_manifest(page, dashboard):
    manifest = json.dumps(builders.build_cluster_queue())
    open_as_operator(page, dashboard, "/check/")
    page.fill("#manifest", manifest)
    page.get_by_label("Period to replay").select_option("1d")
    page.get_by_role("button", name="Replay the last").click()
    expect(page.locator(".page-header")).to_contain_text("with changes to ClusterQueue/pool")
    page.go_back()
    expect(page.locator("#manifest")).to_have_value(manifest)
    expect(page.locator("#failed")).to_be_hidden()


def test_check_hides_outdated_answer_and_keeps_draft_until_sign_out(page, context, dashboard):
    manifest = json.dumps(builders.build_job("draft"))
    open_as_operator(page, dashboard, "/check/")
    page.fill("#manifest", manifest)
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator("#outcome")).to_contain_text("Would")
    page.fill("#manifest", f"{manifest} ")
    expect(page.locator("#outcome")).to_be_hidden()
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator("#outcome")).to_be_visible()

    page.goto(f"{dashboard.url}/jobs/")
    page.go_back()
    expect(page.locator("#manifest")).to_have_value(f"{manifest} ")
    page.goto("about:blank")
    context.clear_cookies(name=re.compile("session"))  # as when it expires; losing the identity cookie is a sign-out
    open_as_operator(page, dashboard, "/check/")
    expect(page.locator("#manifest")).to_have_value(f"{manifest} ")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#token")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_action_form_keeps_its_value_on_reload(page, dashboard):
    open_as_operator(page, dashboard, "/console/actions/create-priority-class/?name=example")
    page.fill("[name=value]", "42")
    page.reload()
    expect(page.locator("[name=value]")).to_have_value("42")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_unrecorded_period_is_distinguishable_from_the_card(page, dashboard, scheme):
    page.emulate_media(color_scheme=scheme)
    open_as_operator(page, dashboard, "/queues/pool/?range=month")
    difference = page.locator("path.unrecorded").first.evaluate("""(path) => {
        const context = document.createElement("canvas").getContext("2d");
        const paintPixel = (color) => {
            context.fillStyle = color;
            context.fillRect(0, 0, 1, 1);
            return context.getImageData(0, 0, 1, 1).data[1];
        };
        const background = paintPixel(getComputedStyle(path.closest(".card")).backgroundColor);
        return Math.abs(paintPixel(getComputedStyle(path).fill) - background);
    }""")
    assert difference >= 25  # of 255


def test_phone_layout_shows_stages_user_and_limits(page, dashboard):
    page.set_viewport_size({"width": 360, "height": 720})
    open_as_operator(page, dashboard, "/jobs/team/workload/next/")
    expect(page.locator(".account span")).to_be_visible()
    assert page.locator(".sidebar nav a").evaluate_all(
        "(links) => links.every((link) => link.scrollWidth <= link.clientWidth)"
    )
    font_sizes = page.locator(".stepper li").evaluate_all(
        "(items) => items.map((item) => parseFloat(getComputedStyle(item).fontSize))"
    )
    assert min(font_sizes) >= 11
    assert page.locator(".stepper li").evaluate_all(
        "(items) => items.every((item) => item.scrollWidth <= item.clientWidth)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.goto(f"{dashboard.url}/queues/pool/")
    row = page.locator("#quota tbody tr", has_text=MIG_RESOURCE)
    expect(row.locator("[data-label='May borrow']")).to_have_text("3")
    expect(row.locator("[data-label='May borrow']")).to_be_visible()
    assert row.locator("th").bounding_box()["height"] < 50  # the resource and its flavor, on one line each
    assert not find_overflows(page)
