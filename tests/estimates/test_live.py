"""End-to-end test of the estimates step and its pages, against a real API server."""

import time
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.builders import NOW, build_flavor, build_local_queue, build_object
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
)
from tests.estimates.timestamps import map_timestamps
from tests.harness import OPERATOR_TOKEN, wait_until


def prepare_for_api_server(item):
    """Return a copy of `item` with timestamps relative to the real clock, a reason in each condition, and no UID."""
    item = map_timestamps(item, (time.time() - NOW).__add__)
    for condition in item.get("status", {}).get("conditions", ()):
        condition["reason"] = condition["reason"] or condition["type"]
    del item["metadata"]["uid"]
    return item


def test_served_dashboard_shows_estimate_alternatives_and_accuracy(start_cluster, serve, page):
    cluster = start_cluster()
    config = [
        build_object("Namespace", "team"),
        build_flavor("standard"),
        build_gpu_queue(8),
        build_gpu_queue(8, "idle"),
        build_local_queue(),
        build_local_queue("spare", "idle"),
    ]
    for item in (
        *config,
        *build_finished_workloads("train", [3600] * 10),
        build_running_workload("train-50", 600),
        build_pending_workload("next"),
    ):
        cluster.create(prepare_for_api_server(item))
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig())

    estimate = wait_until(lambda: dashboard.get("/api/v1/jobs/team/workload/next").json()["start_estimate"])
    assert datetime.fromisoformat(estimate["likely"]).timestamp() - time.time() == pytest.approx(3000, rel=0.1)
    page.goto(f"{dashboard.url}/?token={OPERATOR_TOKEN}")
    page.goto(f"{dashboard.url}/jobs/team/workload/next/")
    expect(page.locator("#estimate")).to_contain_text("likely in")
    expect(page.locator("#alternatives")).to_contain_text('In the queue "spare"')

    for item in (build_running_workload("train-50", 600, finished_age=0), build_running_workload("next", 0)):
        cluster.set_status(item, prepare_for_api_server(item)["status"])
    expect(page.locator("#alternatives, #estimate")).to_have_count(0, timeout=30_000)
    wait_until(lambda: "Over the last 1 start" in dashboard.get("/queues/pool/").text)
