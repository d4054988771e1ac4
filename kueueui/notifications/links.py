"""The paths of the pages that messages and subscriptions link to."""

from urllib.parse import quote, urlencode

from kueueui.verdicts.queries.jobs import JobRow


def build_job_path(row: JobRow) -> str:
    return "/jobs/" + "".join(f"{quote(segment, safe='')}/" for segment in (row.namespace, row.kind, row.name))


def build_sweep_path(row: JobRow) -> str:
    query = {"name": row.sweep} | ({"owner": row.owner} if row.owner else {})
    return f"/jobs/{quote(row.namespace, safe='')}/sweep/?{urlencode(query)}"


def build_job_list_path(**filters: str) -> str:
    return f"/jobs/?{urlencode({name: value for name, value in filters.items() if value})}"
