import gzip
import io
import json
import time
from pathlib import Path

import pytest
import yaml

from kueueui.cluster.files import InputError, read_history, read_manifests, read_snapshot
from kueueui.cluster.schema.yaml import parse_yaml_documents
from kueueui.records.base import MalformedObject
from kueueui.records.pods import Pod

RECORDINGS_DIRECTORY = Path(__file__).parents[1] / "recordings"
RECORDING_PATH = RECORDINGS_DIRECTORY / "configured/cluster.json.gz"
RECORDED_LIST = json.loads(gzip.decompress(RECORDING_PATH.read_bytes()))
RECORDED_ITEMS = RECORDED_LIST["items"]
JOB_YAML = """\
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels: {version: "1.10", count: "3"}
spec:
  suspend: true
  parallelism: 1000
  template:
    spec:
      restartPolicy: Never
      containers:
      - {name: a, image: runner, resources: {requests: {cpu: "100m", memory: "1000"}}}
      - {name: b, image: runner, resources: {requests: {cpu: "100m", memory: "1000"}}}
"""


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="dump"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def build_job(name="a", uid="1", **spec):
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "uid": uid}, "spec": spec}


def encode_watch_stream(*events):
    return "\n".join(
        json.dumps({"at": timestamp, "type": event_type, "object": item}) for timestamp, event_type, item in events
    )


FORMAT_ENCODERS = {
    "pretty JSON": lambda: json.dumps(RECORDED_LIST, indent=4),
    "an array": lambda: json.dumps(RECORDED_ITEMS),
    "JSON lines": lambda: "\n".join(map(json.dumps, RECORDED_ITEMS)),
    "kubectl's watch": lambda: "\n".join(
        json.dumps({"type": "ADDED", "object": item}, indent=4) for item in RECORDED_ITEMS
    ),
    "an array of events": lambda: json.dumps([{"type": "ADDED", "object": item} for item in RECORDED_ITEMS]),
    "a YAML List": lambda: yaml.safe_dump(RECORDED_LIST),
    "YAML documents": lambda: "# comment\n---\n---\n" + yaml.safe_dump_all(RECORDED_ITEMS) + "---\n",
    "a YAML watch": lambda: yaml.safe_dump_all({"type": "ADDED", "object": item} for item in RECORDED_ITEMS),
    "gzipped YAML": lambda: gzip.compress(yaml.safe_dump(RECORDED_LIST).encode()),
    "JSON with a byte-order mark": lambda: json.dumps(RECORDED_LIST).encode("utf-8-sig"),
    "PowerShell's JSON": lambda: json.dumps(RECORDED_LIST, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "PowerShell's YAML": lambda: yaml.safe_dump(RECORDED_LIST).replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("format_name", FORMAT_ENCODERS)
def test_all_input_formats_give_equal_snapshots(write_file, format_name):
    assert read_snapshot([write_file(FORMAT_ENCODERS[format_name]())]) == read_snapshot([RECORDING_PATH])


def test_directory_and_standard_input_give_same_snapshot_as_file(write_file, tmp_path, monkeypatch):
    write_file(json.dumps(RECORDED_ITEMS[:40]), "a.json")
    write_file(gzip.compress(yaml.safe_dump_all(RECORDED_ITEMS[40:]).encode()), "b.YML.gz")
    write_file("not: [a dump", "README.md")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(RECORDING_PATH.read_bytes())))
    assert read_snapshot([tmp_path]) == read_snapshot(["-"]) == read_snapshot([RECORDING_PATH])


def test_typed_list_supplies_item_kind_and_marks_kind_as_read(write_file):
    jobs = {"apiVersion": "batch/v1", "kind": "JobList", "items": [{"metadata": {"name": "a"}}]}
    nodes = {"apiVersion": "v1", "kind": "NodeList", "items": []}
    snapshot = read_snapshot([write_file(json.dumps(jobs) + json.dumps(nodes))])
    assert [(record.kind, record.namespace) for record in snapshot.records] == [("Job", "default")]
    assert "Node" not in snapshot.coverage.unread


def test_absent_referenced_kinds_are_unread(write_file):
    coverage = read_snapshot(
        [write_file(json.dumps([item for item in RECORDED_ITEMS if item["kind"] == "Workload"]))]
    ).coverage
    assert coverage.from_file
    assert {"Job", "LocalQueue", "WorkloadPriorityClass", "Pod", "Node"} <= coverage.unread.keys()
    assert not {"Workload", "JobSet", "Cohort", "LimitRange", "Event", "ConfigMap"} & coverage.unread.keys()


def test_snapshot_time_is_latest_past_timestamp(write_file):
    status = {
        "conditions": [{"type": "Evicted", "status": "True", "lastTransitionTime": "1970-01-01T00:01:00Z"}],
        "requeueState": {"requeueAt": "2030-01-01T00:00:00Z"},
    }
    path = write_file(json.dumps({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "status": status}))
    assert read_snapshot([path]).now == 60
    assert read_snapshot([path], at=5).now == 5


def test_watch_stream_gives_final_state_and_history(write_file):
    path = write_file(
        encode_watch_stream(
            (1, "ADDED", build_job()),
            (2, "MODIFIED", build_job(suspend=True)),
            (3, "BOOKMARK", {"metadata": {"resourceVersion": "9"}}),
            (4, "ADDED", build_job("b", "2")),
            (5, "DELETED", build_job("b", "2", suspend=True)),
            (6, "ADDED", build_job("a", "3")),
        )
    )
    snapshot, history = read_history([path])
    assert ([record.uid for record in snapshot.records], snapshot.now) == (["3"], 6)
    assert [(record.uid, record.suspended) for record in snapshot.deleted_records] == [("2", True), ("1", True)]
    changes = [(timestamp, change if isinstance(change, str) else change.name) for timestamp, change in history]
    assert changes == [(1, "a"), (2, "a"), (4, "b"), (5, "b"), (5, "2"), (6, "1"), (6, "a")]


def test_other_pod_is_removed_when_it_terminates(write_file):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "uid": "1"}, "spec": {"nodeName": "n"}}
    terminated = pod | {"status": {"phase": "Succeeded"}}
    assert len(read_snapshot([write_file(encode_watch_stream((1, "ADDED", pod)))]).records) == 1
    assert (
        read_snapshot([write_file(encode_watch_stream((1, "ADDED", pod), (2, "MODIFIED", terminated)))]).records == []
    )


def test_recorded_watch_stream_matches_final_recorded_snapshot():
    def read_records(file_name):
        records = read_snapshot([RECORDINGS_DIRECTORY / "defaults" / file_name]).records
        return {record.uid: record for record in records if record.kind in ("Workload", "Job", "ClusterQueue")}

    assert read_records("watch.jsonl.gz") == read_records("after-fixes.json.gz")


def test_malformed_object_does_not_affect_other_objects(write_file):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "labels": []}}
    records = read_snapshot([write_file(json.dumps([build_job(parallelism="many"), pod, build_job("b", "2")]))]).records
    assert [isinstance(record, MalformedObject) for record in records] == [True, True, False]


@pytest.mark.parametrize(
    "manifest",
    [
        JOB_YAML.replace('"', "").replace("100m", "0.1"),
        JOB_YAML.replace("1000", "1e3"),
        JOB_YAML.replace("true", "yes"),
        JOB_YAML.replace("- {name: a,", "- &first {name: a,").replace(
            JOB_YAML.splitlines()[-1], "      - {<<: *first, name: b}"
        ),
        JOB_YAML.replace("  name: train\n", "  name: train # ünïcode\n  annotations:\n  creationTimestamp: null\n"),
        f"---\n# nothing\n---\n{JOB_YAML}...\n---\n",
    ],
)
def test_equivalent_yaml_gives_equal_records(manifest, write_file):
    assert read_snapshot([write_file(manifest)]).records == read_manifests(JOB_YAML.encode(), "job.yaml").records


def test_manifests_preserve_order_and_include_unlabelled_pods():
    text = (
        f"{JOB_YAML}---\napiVersion: v1\nkind: Secret\n---\napiVersion: v1\nkind: Pod\nmetadata: {{generateName: p-}}"
    )
    records, skipped, *_ = read_manifests(text.encode(), "all.yaml", "vision")
    assert [(record.namespace, record.name) for record in records] == [("vision", "train"), ("vision", "p-")]
    assert isinstance(records[1], Pod)
    assert skipped == ["v1 Secret"]


def build_billion_laughs_yaml():
    return "a0: &a0 [ha]\n" + "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(20))


def build_nested_aliases_yaml():
    return "a0: &a0 []\n" + "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(300))


INVALID_INPUTS = {
    "a tab": (JOB_YAML.replace("  suspend", "\tsuspend"), 7, "tab"),
    "an unclosed quote": (JOB_YAML.replace("train", "'train"), 4, "quoted scalar"),
    "no separator": (JOB_YAML + JOB_YAML, 15, "put a line of ---"),
    "a template": (JOB_YAML.replace("train", "{{ .Values.name }}"), 4, "render it first"),
    "an unknown alias": (JOB_YAML.replace("train", "*train"), 4, "alias"),
    "an invalid quantity": (
        "---\n" + JOB_YAML.replace("100m", "lots"),
        14,
        r"Job train: .*requests.cpu must be a quantity",
    ),
    "a wrong type": (JOB_YAML.replace("1000\n", "[]\n"), 8, "spec.parallelism must be an integer"),
    "no name": (JOB_YAML.replace("name: train", "nome: train"), 4, "metadata.nome is an unknown field"),
    "an invalid namespace": (
        JOB_YAML.replace("name: train", "name: train\n  namespace: A_B"),
        5,
        "metadata.namespace may contain",
    ),
    "no kind": (JOB_YAML.replace("kind: Job\n", ""), 1, "apiVersion and kind"),
    "a trailing comma": ('{\n"kind": "Job",\n}', 3, "trailing comma"),
    "truncated JSON": ('{\n"kind": "Job",\n"spec": {\n', 3, "is truncated"),
    "an item with no kind": (json.dumps([build_job(), {"name": "b"}], indent=1), 11, "apiVersion and kind"),
    "a wrong API group": (
        f"{JOB_YAML}---\n{JOB_YAML.replace('batch/v1', 'v1')}",
        16,
        'the Job of the API group "batch"',
    ),
    "milliseconds": (
        encode_watch_stream((1, "ADDED", build_job()), (1.8e12, "ADDED", build_job())),
        2,
        "seconds since 1970",
    ),
    "no documents": ("# nothing\n", None, "contains no job"),
    "another kind": ("apiVersion: batch.volcano.sh/v1alpha1\nkind: Job", None, "only batch.volcano.sh/v1alpha1 Job"),
    "binary": (b"\x89PNG\r\n\x1a\n\xff\xfe", 1, "not text"),
    "truncated gzip": (gzip.compress(JOB_YAML.encode())[:-20], None, "gzip"),
    "too large": (gzip.compress(b" " * 5 * 2**20), None, "limit of 4 MiB"),
    "too many objects": ("---\n".join([JOB_YAML] * 501), 7501, "at most 500"),
    "deep YAML": ("- " * 300, 1, "200 levels"),
    "deep JSON": ('{"a":' * 10**5, None, "nested too deeply"),
    "deep JSON, well formed": ('{"a":' * 201 + "1" + "}" * 201, None, "limit is 200 levels"),
    "deep aliases": (build_nested_aliases_yaml(), 201, "200 levels"),
    "expanding aliases": (build_billion_laughs_yaml(), 8, "aliases expand"),
}


@pytest.mark.parametrize("case_name", INVALID_INPUTS)
def test_input_error_has_file_name_line_and_cause(case_name):
    content, expected_line, expected_cause = INVALID_INPUTS[case_name]
    with pytest.raises(InputError, match=expected_cause) as raised:
        read_manifests(content if isinstance(content, bytes) else content.encode(), "job.yaml")
    assert str(raised.value).startswith(f"job.yaml, line {expected_line}: " if expected_line else "job.yaml: ")


def test_missing_file_empty_file_and_empty_directory_raise_input_error(write_file, tmp_path):
    for path, expected_cause in [(tmp_path, "contains no JSON or YAML"), (tmp_path / "absent", "No such file")]:
        with pytest.raises(InputError, match=expected_cause):
            read_snapshot([path])
    with pytest.raises(InputError, match="contains no job"):
        read_snapshot([write_file("")])


@pytest.mark.parametrize("recording", ["defaults", "old-release"])
def test_derived_pod_sets_match_recorded_workloads(recording):
    def summarize_pod_sets(record):
        return [
            (
                pod_set.name,
                pod_set.count,
                pod_set.min_count,
                pod_set.topology,
                [container.name for container in pod_set.spec.containers],
            )
            for pod_set in record.pod_sets
        ]

    records = {
        record.uid: record for record in read_snapshot([RECORDINGS_DIRECTORY / recording / "cluster.json.gz"]).records
    }
    owned = [(record, record.owners[0]) for record in records.values() if record.kind == "Workload" and record.owners]
    pairs = [(workload, records[owner.uid]) for workload, owner in owned if owner.kind != "Pod"]
    assert {job.kind for _, job in pairs} == {"Job", "JobSet"}
    assert [summarize_pod_sets(job) for _, job in pairs] == [summarize_pod_sets(workload) for workload, _ in pairs]


def test_yaml_merge_keys_take_linear_time_and_earlier_sources_win():
    sources = ", ".join(f"{{key-{index}: a, shared: '{index}'}}" for index in range(40_000))
    started_at = time.process_time()
    ((_, document),) = parse_yaml_documents(f"{{<<: [{sources}], key-0: b}}".encode())
    assert time.process_time() - started_at < 3  # quadratic merging takes over 10 s
    assert (len(document), document["shared"], document["key-0"]) == (40_001, "0", "b")
