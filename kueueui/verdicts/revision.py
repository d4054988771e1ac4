"""The revision of the stored verdicts, which the steps that read them poll."""

from kueueui.polling import precompile_query
from kueueui.verdicts.models import Progress

_fetch_revision_row = precompile_query(Progress.objects.filter(complete=True).values_list("revision"))


def read_complete_revision() -> int | None:
    """Return the current revision, or None until every job has had its first verdict."""
    row = _fetch_revision_row()
    return int(row[0]) if row else None
