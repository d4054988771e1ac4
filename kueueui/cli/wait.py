"""`explain --wait`: polls until the selected jobs run, or one of them cannot."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from kueueui.cli.errors import EXIT_NOT_FOUND, CommandError
from kueueui.cli.job_selector import JobSelector
from kueueui.cli.printers import VerdictList
from kueueui.cluster.errors import ClusterError
from kueueui.records.verdict import Verdict
from kueueui.terminal import print_diagnostic

EXIT_NOT_RUNNING = 3
EXIT_TIMEOUT = 4
MIN_POLL_SECONDS = 2
_POLL_DELAY_FACTOR = 4  # each sleep is at least this multiple of the read's duration, to limit the server's load


def compute_poll_delay(started_at: float) -> float:
    """Return the seconds to sleep after a read that began at the monotonic time `started_at`."""
    return max(MIN_POLL_SECONDS, _POLL_DELAY_FACTOR * (time.monotonic() - started_at))


def _cannot_run(job: Verdict) -> bool:
    return job.state == "blocked" or (job.state == "finished" and job.outcome != "succeeded")


def wait_for_jobs(
    load_verdicts: Callable[[JobSelector], VerdictList], selector: JobSelector, timeout: float
) -> tuple[int, VerdictList]:
    """Return the exit status, and the verdicts that decided it. Raises CommandError and ClusterError.

    A missing or blocked job must be seen in two consecutive reads, since a new object reaches a dashboard with a delay.
    """
    deadline = time.monotonic() + timeout
    verdicts: VerdictList | None = None
    was_missing = False
    previous_failures: Sequence[str] = ()
    while True:
        started_at = time.monotonic()
        try:
            latest = load_verdicts(replace(selector, all_states=True))
            if not latest.jobs:
                raise CommandError(f"No jobs found {selector.namespace_phrase}.", EXIT_NOT_FOUND)
        except (ClusterError, CommandError) as error:
            is_missing = isinstance(error, CommandError) and error.status == EXIT_NOT_FOUND
            if (was_missing if is_missing else verdicts is None) or time.monotonic() >= deadline:
                raise
            if not is_missing:
                print_diagnostic(f"kueueui: {error} Retrying.")
            was_missing, previous_failures = is_missing, ()
        else:
            verdicts, was_missing = latest, False
            failed_jobs = list(filter(_cannot_run, verdicts.jobs))
            is_expired = time.monotonic() >= deadline
            if any(job.state == "finished" or job.uid in previous_failures or is_expired for job in failed_jobs):
                return EXIT_NOT_RUNNING, VerdictList(verdicts.as_of, failed_jobs)
            if all(job.state in ("running", "finished") for job in verdicts.jobs):
                return 0, verdicts
            if is_expired:
                return EXIT_TIMEOUT, verdicts
            previous_failures = [job.uid for job in failed_jobs]
        time.sleep(max(0, min(compute_poll_delay(started_at), deadline - time.monotonic())))
