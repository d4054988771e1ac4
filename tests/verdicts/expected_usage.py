"""Computes usage from raw watch events, without the product's code."""

from collections import Counter, defaultdict
from datetime import datetime

from kubernetes.utils import parse_quantity


def parse_time(text):
    return datetime.fromisoformat(text).timestamp()


def compute_expected_hours(events, resource, now):
    """Return the hours of `resource` by namespace. An event's `at` is needed only for a deletion with no timestamp."""
    open_admissions = {}  # by Workload UID: namespace, amount and start
    hours = Counter()

    def close_admission(uid, end):
        if uid in open_admissions:
            namespace, amount, start = open_admissions.pop(uid)
            hours[namespace] += amount * (end - start) / 3600

    finished_uids = set()
    for event in events:
        workload = event["object"]
        metadata, status = workload["metadata"], workload.get("status", {})
        if workload["kind"] != "Workload" or (uid := metadata["uid"]) in finished_uids:
            continue
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        if admission := status.get("admission"):
            quantities = (item["resourceUsage"].get(resource, 0) for item in admission["podSetAssignments"])
            reserved_at = parse_time(conditions["QuotaReserved"]["lastTransitionTime"])
            open_admissions[uid] = metadata["namespace"], float(sum(map(parse_quantity, quantities))), reserved_at
        elif "QuotaReserved" in conditions:
            close_admission(uid, parse_time(conditions["QuotaReserved"]["lastTransitionTime"]))
        if "Finished" in conditions:
            close_admission(uid, parse_time(conditions["Finished"]["lastTransitionTime"]))
            finished_uids.add(uid)
        elif event["type"] == "DELETED":
            deleted_at = metadata.get("deletionTimestamp")
            close_admission(uid, parse_time(deleted_at) if deleted_at else event["at"])
    for uid in list(open_admissions):
        close_admission(uid, now)
    return {namespace: value for namespace, value in hours.items() if value}


def list_runs(events):
    """Return the start and end of each admitted run, by the namespace and name of the job. The last end is None."""
    end_times = defaultdict(dict)  # by job and start
    for event in events:
        metadata, status = event["object"]["metadata"], event["object"].get("status", {})
        admitted = next((item for item in status.get("conditions", ()) if item["type"] == "Admitted"), None)
        if admitted and metadata.get("ownerReferences"):
            runs = end_times[metadata["namespace"], metadata["ownerReferences"][0]["name"]]
            if admitted["status"] == "True":
                runs[parse_time(admitted["lastTransitionTime"])] = None
            elif runs:
                runs[max(runs)] = runs[max(runs)] or parse_time(admitted["lastTransitionTime"])
    return {job: sorted(runs.items()) for job, runs in end_times.items()}


def read_reported_hours(client, resource):
    rows = client.get("/api/v1/usage?by=namespace").json()["results"]
    return {row["namespace"]: row["hours"] for row in rows if row["resource"] == resource and row["hours"]}
