"""Tests of which causes get a Warning event, and of the event's name and message."""

import re

import pytest

from kueueui.actions.events.messages import MAX_MESSAGE_BYTES, build_event_name, build_events
from kueueui.records.base import Condition
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.verdict import Cause

INADMISSIBLE_CONDITIONS = (Condition("QuotaReserved", False, "Inadmissible"),)


def build_job_events(*codes, blocks=True, message="Test message.", **fields):
    identity = {"key": "u1", "uid": "u1", "kind": "Job", "api_version": "batch/v1", "name": "train", "created_at": 0}
    identity |= {"namespace": "vision", "tenant": "t1", "phase": "unqueued"}
    causes = tuple(Cause(code, message, "admin", blocks=blocks) for code in codes)
    return list(build_events(JobDiagnosis(**identity | fields, causes=causes)))


@pytest.mark.parametrize(
    ("codes", "fields", "expected_reasons"),
    [
        (["priority-class-missing", "local-queue-missing"], {}, ["PriorityClassNotFound", "LocalQueueNotFound"]),
        (["flavor-missing", "flavor-missing"], {}, ["FlavorNotFound"]),
        (
            ["priority-class-missing", "local-queue-missing"],
            {"conditions": INADMISSIBLE_CONDITIONS},
            ["PriorityClassNotFound"],
        ),
        (["exceeds-max-quota"], {"conditions": (Condition("PodsReady", False),)}, ["ExceedsMaxQuota"]),
        (["reactivation-stalled"], {"conditions": INADMISSIBLE_CONDITIONS}, ["ReactivationStalled"]),
        (["deactivated"], {"conditions": (Condition("Evicted", True),)}, []),
        (["admission-gated"], {"blocks": False}, []),
        (["unknown", "kueue-not-running"], {}, []),
        (["image-pull-failing"], {"phase": "unmanaged"}, []),
        ([], {"wait_reasons": WaitReasons(behind_head=True, head_blocked=True)}, ["BehindQueueHead"]),
        ([], {"wait_reasons": WaitReasons(behind_head=True)}, []),
    ],
)
def test_events_cover_only_blocking_causes_that_kueue_does_not_report(codes, fields, expected_reasons):
    assert [event["reason"] for event in build_job_events(*codes, **fields)] == expected_reasons


def test_long_message_is_truncated_and_keeps_link(settings):
    settings.KUEUEUI_PUBLIC_URL = "https://example.org/why"
    (event,) = build_job_events("workload-invalid", message="\N{SNOWMAN}" * 2000)
    assert MAX_MESSAGE_BYTES - 3 <= len(event["message"].encode()) <= MAX_MESSAGE_BYTES
    assert event["message"].endswith("\N{SNOWMAN}... See https://example.org/why/jobs/vision/job/train/")


def test_event_names_are_valid_and_unique_per_uid_and_reason():
    long_name = "a" * 199 + "." + "b" * 53
    names = {build_event_name(long_name, uid, reason) for uid in ("u1", "u2") for reason in ("One", "Two")}
    assert len(names) == 4
    assert all(re.fullmatch(r"a+\.[a-z0-9-]+", name) and len(name) <= 253 for name in names)
