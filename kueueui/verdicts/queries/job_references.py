"""Object references as users type them: `name`, `namespace/name`, `job.batch/name` or `namespace/job/name`."""

from typing import NamedTuple

from django.db.models import Q

_WORKLOAD_KIND_NAMES = ("workload", "wl")


class JobReference(NamedTuple):
    name: str
    qualifiers: tuple[str, ...] = ()  # each is a namespace or a kind; the syntax does not distinguish them

    def match_object(self) -> Q:
        """Match the rows, of jobs or of mirrored objects, whose namespace or kind satisfies every qualifier."""
        return Q(*(Q(namespace=text) | Q(kind__iexact=_get_kind(text)) for text in self.qualifiers))

    def match_workload(self) -> Q:
        """Match the job rows whose Workload satisfies every qualifier."""
        return Q(*(Q(namespace=text) for text in self.qualifiers if _get_kind(text) not in _WORKLOAD_KIND_NAMES))


def parse_job_reference(text: str) -> JobReference:
    """Parse `text`. Only its last three segments count, so the URL of a job's page is a reference too."""
    *qualifiers, name = text.lower().split("/")[-3:]
    return JobReference(name, tuple(filter(None, qualifiers)))


def _get_kind(qualifier: str) -> str:
    """Return the singular kind of a resource name such as "jobs.batch"."""
    return qualifier.partition(".")[0].removesuffix("s")
