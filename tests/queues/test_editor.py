"""The page on which an admin tries another setup for a ClusterQueue."""

import html
import json
import re

import msgspec
import pytest
from msgspec.structs import replace

from kueueui.cluster.files import read_manifests
from kueueui.diagnosis.render.queue_manifest import build_queue_manifest
from kueueui.mirror.models import MirrorState
from kueueui.records.queues import ClusterQueue
from kueueui.web.queue_editor import QueueEditorForm
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client
from tests.builders import NOW, build_cluster_queue, build_records, build_resource_group
from tests.stored import read_recording, store_snapshot
from tests.web.helpers import get_links, get_page_text

PATH = "/what-if/pool/"
FULL_QUEUE = build_cluster_queue(
    "full",
    build_resource_group(standard={"cpu": ("1500m", 2, 1), "memory": "3G"}),
    cohortName="org",
    namespaceSelector={"matchLabels": {"a": "yes"}, "matchExpressions": [{"key": "b", "operator": "Exists"}]},
    stopPolicy="Hold",
    queueingStrategy="StrictFIFO",
    admissionChecksStrategy={"admissionChecks": [{"name": "nodes", "onFlavors": ["standard"]}]},
    admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"},
    flavorFungibility={"whenCanBorrow": "TryNextFlavor", "whenCanPreempt": "MayStopSearch"},
    fairSharing={"weight": "250m"},
    preemption={
        "reclaimWithinCohort": "Any",
        "borrowWithinCohort": {"policy": "LowerPriority", "maxPriorityThreshold": 0},
    },
)


@pytest.fixture
def submit_form(db):
    """Return a function that posts the editor's initial values, with some replaced."""
    store_snapshot(snapshot := build_tenant_snapshot())
    MirrorState.objects.update(stopped_at=NOW)
    queue = next(record for record in snapshot.records if record.name == "pool")
    initial = {name: field.initial or "" for name, field in QueueEditorForm(queue, None).fields.items()}
    return lambda changes: create_operator_client().post(PATH, initial | changes)


@pytest.mark.parametrize("recording", ["defaults", "old-release", "random-trees", None])
def test_manifest_keeps_every_field_of_the_record(recording):
    records = read_recording(recording).records if recording else build_records(FULL_QUEUE)
    queues = [record for record in records if isinstance(record, ClusterQueue)]
    data = json.dumps(list(map(build_queue_manifest, queues))).encode()
    for queue, parsed in zip(queues, read_manifests(data, "queues").records, strict=True):
        status_fields = ("uid", "created_at", "managed_by", "active", "reported_usage")
        assert replace(parsed, **{name: getattr(queue, name) for name in status_fields}) == queue


def test_editor_shows_the_effect_and_the_yaml(submit_form):
    assert PATH in get_links(create_operator_client().get("/queues/pool/"))
    response = submit_form({"preemption.withinClusterQueue": "LowerPriority", "standard/cpu/borrowingLimit": " 3 "})
    text = get_page_text(response)
    assert "would stop" in text
    assert "1 job would start" in text
    manifest = msgspec.yaml.decode(
        html.unescape(re.search(r'id="manifest-yaml".*?<code>(.*?)</code>', response.text, re.S)[1])
    )
    assert manifest["spec"]["preemption"]["withinClusterQueue"] == "LowerPriority"
    (quota,) = manifest["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    assert quota == {"name": "cpu", "nominalQuota": "8", "borrowingLimit": "3"}


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"standard/cpu/nominalQuota": "<b>lots"}, "nominalQuota of cpu in standard: Give a quantity"),
        ({"standard/cpu/nominalQuota": ""}, "is required"),
        ({"queueingStrategy": "Random"}, "Select a valid choice"),
        ({"standard/cpu/lendingLimit": "9"}, "lendingLimit"),
        ({"preemption.borrowWithinCohort.policy": "LowerPriority", "replay": ""}, "must be Never while"),
        ({"replay": "", "period": "forever"}, "The period must be"),
    ],
)
def test_invalid_value_gets_an_error_and_no_yaml(submit_form, changes, expected_text):
    text = get_page_text(submit_form(changes))
    assert expected_text in text
    assert "The changed ClusterQueue" not in text


def test_replay_button_queues_a_replay(submit_form):
    response = submit_form({"standard/cpu/nominalQuota": "12", "replay": "", "period": "7d"})
    assert "with changes to ClusterQueue/pool" in get_page_text(create_operator_client().get(response.url))


def test_tenant_has_no_editor(submit_form):
    client = create_tenant_client("team")
    assert PATH not in get_links(client.get("/queues/pool/"))
    assert client.get(PATH).status_code == client.post(PATH).status_code == 403


def test_editor_and_replay_mark_queues_as_the_current_section(submit_form):
    for path in (PATH, submit_form({"replay": "", "period": "7d"}).url):
        assert 'aria-current="page">Queues<' in create_operator_client().get(path).text
