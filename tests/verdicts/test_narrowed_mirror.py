"""Jobs that leave the mirror because its namespaces or kinds were narrowed."""

from msgspec.structs import replace

from kueueui.records.snapshot import Changes, Coverage, Snapshot
from kueueui.verdicts.models import TimelineEntry
from kueueui.verdicts.store.writer import VerdictWriter
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot
from tests.builders import NOW, build_job, build_records
from tests.stored import store_snapshot


def test_jobs_outside_the_namespaces_are_not_recorded_as_deleted(db):
    snapshot = build_tenant_snapshot()
    store_snapshot(snapshot)
    VerdictWriter().apply(Changes(snapshot.now, Coverage(namespaces=("team",))))
    entries = TimelineEntry.objects.filter(type=TimelineEntry.Type.DELETION).select_related("job")
    assert {(entry.job.namespace == "team", entry.code == "NotMirrored") for entry in entries} == {
        (True, False),
        (False, True),
    }
    job = next(entry.job for entry in entries if entry.job.namespace != "team" and "waiting" in entry.message)
    verdict = create_operator_client().get(f"/api/v1/jobs/{job.namespace}/{job.kind.lower()}/{job.name}").json()
    assert "no longer reads it" in verdict["summary"]


def test_jobs_of_a_removed_custom_kind_are_not_recorded_as_deleted(db):
    *config, job = build_records(build_job("custom"))
    custom_job = replace(job, kind="Simulation", api_version="example.com/v1", framework="")
    store_snapshot(Snapshot([*config, custom_job, *build_records(build_job("deleted"), base=False)], NOW))
    VerdictWriter().apply(Changes(NOW + 60, changed=config))
    entries = TimelineEntry.objects.filter(type=TimelineEntry.Type.DELETION).select_related("job")
    assert {entry.job.name: entry.code == "NotMirrored" for entry in entries} == {"custom": True, "deleted": False}
    verdict = create_operator_client().get("/api/v1/jobs/team/simulation/custom").json()
    assert "no longer reads it" in verdict["summary"]
    assert "stopped reading this job" in create_operator_client().get("/jobs/team/simulation/custom/").text
    assert ">Not read<" in create_operator_client().get("/?q=custom").text
