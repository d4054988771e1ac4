"""The Grafana dashboard's queries, on a real Prometheus that scrapes the product."""

import json

import pytest

from tests import builders
from tests.builders import build_condition
from tests.diagnosis.pending_jobs import QUEUES, build_preempted_workload
from tests.harness import OPERATOR_TOKEN, ROOT, Process, find_free_port, find_program
from tests.harness.dashboard import HttpClient
from tests.web.helpers import build_job_with_missing_class

DASHBOARD = json.loads((ROOT / "deploy/chart/monitoring/grafana.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
# By panel title, the value of each series by its legend. Every job is an hour old, and started a minute ago if it has.
EXPECTED_VALUES = {
    "Blocked jobs": {"": 2},
    "Waiting jobs": {"": 3},
    "Oldest wait": {"": 3600},
    "Evictions in the last hour": {"": 3},
    "Queues in a preemption loop": {"": 2},
    "Age of the data": {"": 0},
    "Blocked jobs by cause": {"workload-priority-class-missing": 2},
    "Waiting jobs by cause": {"awaiting-kueue": 2, "requeue-backoff": 1},
    "Oldest waiting job": {"ads": 3600, "nlp": 3600, "vision": 3600},
    "Wait before a start": {"vision, median": 3540, "vision, 90th percentile": 3540},
    "Use of nominal quota": {"ads": 0, "nlp": 0, "pool": 0, "vision": 1.75},
    "Fair shares": {"ads": 0, "nlp": 0, "vision": 0.25},
    "Evictions by reason": {"Preempted": 2, "PodsReadyTimeout": 1},
    "Preemption loops": {"ads": 1, "nlp": 1, "pool": 0, "vision": 0},
}


def build_cluster_objects():
    evicted = [build_condition("Admitted"), build_condition("Evicted", reason="PodsReadyTimeout", age=30)]
    return [
        *(builders.build_object("Namespace", "team"), builders.build_flavor("standard"), *QUEUES),
        *(builders.build_cluster_queue(), builders.build_local_queue()),
        builders.build_config(fairSharing={"preemptionStrategies": ["LessThanInitialShare"]}),
        *(build_preempted_workload("a", "ads", "b"), build_preempted_workload("b", "nlp", "a")),
        builders.build_object("WorkloadPriorityClass", "high", value=1),
        *(build_job_with_missing_class(name) for name in ("typo", "mistake")),
        builders.build_admitted_workload("borrower", "vision", spec={"queueName": "vision"}, cpu=12),
        builders.build_admitted_workload("evicted", "vision", conditions=evicted, spec={"queueName": "vision"}, cpu=2),
        builders.build_object("Namespace", "newest", age=0),  # sets the file's clock
    ]


@pytest.fixture(scope="module")
def prometheus(module_serve, tmp_path_factory):
    """It scrapes one dashboard as two instances, as it would two web processes."""
    directory, client = tmp_path_factory.mktemp("prometheus"), HttpClient(find_free_port())
    dump = {"apiVersion": "v1", "kind": "List", "items": build_cluster_objects()}
    (directory / "dump.json").write_text(json.dumps(dump))
    dashboard = module_serve("--from", directory / "dump.json")
    scrape = {"authorization": {"credentials": OPERATOR_TOKEN}, "scrape_interval": "1s"}
    scrape["static_configs"] = [{"targets": [f"127.0.0.1:{dashboard.port}"]}]
    config = {"scrape_configs": [scrape | {"job_name": name} for name in ("first", "second")]}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    command = [find_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with Process(
        [*command, f"--web.listen-address=127.0.0.1:{client.port}"], directory / "log", cwd=directory
    ) as server:
        server.wait_until(lambda: len(run_query(client, "up == 1")) == 2, ignored_errors=(OSError, AssertionError))
        yield client


def run_query(prometheus, expression):
    response = prometheus.get("/api/v1/query", token=None, params={"query": expression})
    assert response.ok, response.text
    return response.json()["data"]["result"]


def query_panel(prometheus, title, queue_pattern=".*"):
    values = {}
    for target in PANELS[title]["targets"]:
        for series in run_query(prometheus, target["expr"].replace("$cluster_queue", queue_pattern)):
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format_map(series["metric"])
            assert legend not in values
            values[legend] = float(series["value"][1])
    return values


@pytest.mark.parametrize("title", PANELS)
def test_panel_shows_the_state_of_the_cluster(prometheus, title):
    assert query_panel(prometheus, title) == EXPECTED_VALUES[title]


def test_variable_lists_the_queues_and_narrows_every_panel(prometheus):
    variable = DASHBOARD["templating"]["list"][1]
    metric, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
    assert {series["metric"][label] for series in run_query(prometheus, metric)} == {"ads", "nlp", "pool", "vision"}
    for title, panel in PANELS.items():
        assert query_panel(prometheus, title, "absent") == ({"": 0} if panel["type"] == "stat" else {}), title
