"""Custom job kinds, which KUEUEUI_JOB_KINDS describes by field paths."""

from functools import partial
from typing import Any

import msgspec

from kueueui.cluster.integrations.base import Integration, JobObject, add_job_and_status_fields
from kueueui.cluster.kinds import CustomKindSpec, Kind, PodSetPaths
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiStruct, Int32
from kueueui.cluster.schema.pods import PodTemplate
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet


def build_integration(kind: Kind, spec: CustomKindSpec) -> Integration:
    return Integration(kind, _build_schema(spec), partial(_normalize_custom_job, spec))


def _is_field_path(name: str) -> bool:
    return name.startswith("spec.")


def _build_schema(spec: CustomKindSpec) -> type[JobObject]:
    """Build an allowlist of only the fields that `spec` names."""
    leaf_types: dict[str, Any] = {spec.suspend: bool}
    for paths in spec.pod_sets:
        leaf_types[paths.template] = PodTemplate
        if paths.count:
            leaf_types[paths.count] = Int32
        if _is_field_path(paths.name):
            leaf_types[paths.name] = str
    by_segments = {tuple(path.split(".")): leaf_type for path, leaf_type in leaf_types.items()}
    schema: type[JobObject] = _build_struct(by_segments, JobObject)
    return schema


def _build_struct(leaf_types: dict[tuple[str, ...], Any], base: type[ApiStruct]) -> Any:
    """Define a subclass of `base` with one optional field for each distinct first segment in `leaf_types`."""
    fields: list[tuple[str, Any, Any]] = []
    for segment in dict.fromkeys(path[0] for path in leaf_types):
        children = {path[1:]: leaf_type for path, leaf_type in leaf_types.items() if path[0] == segment}
        field_type: Any = children[()] if () in children else _build_struct(children, ApiStruct)
        if segment.endswith("[]"):
            field_type = tuple[field_type, ...]
        fields.append((segment.removesuffix("[]"), field_type | None, None))
    return msgspec.defstruct("CustomStruct", fields, bases=(base,), frozen=True)


def _get_values(job: JobObject, path: str) -> list[Any]:
    """Return the value at `path` for each item of the lists on that path, with None where the field is absent."""
    values: list[Any] = [job]
    for segment in path.split("."):
        values = [getattr(value, segment.removesuffix("[]"), None) for value in values]
        if segment.endswith("[]"):
            values = [item for items in values for item in items or ()]
    return values


def _build_pod_sets(job: JobObject, paths: PodSetPaths) -> list[PodSet]:
    counts = dict(enumerate(_get_values(job, paths.count))) if paths.count else {}
    names = dict(enumerate(_get_values(job, paths.name))) if _is_field_path(paths.name) else {}
    pod_sets = []
    for index, template in enumerate(_get_values(job, paths.template)):
        if template:
            default_name = f"{'main' if names else paths.name}-{index}" if "[]" in paths.template else paths.name
            name = names.get(index) or default_name
            count = counts.get(index)
            pod_sets.append(build_pod_set(name.lower(), template, 1 if count is None else count))
    return pod_sets


def _normalize_custom_job(spec: CustomKindSpec, job: JobObject, fields: RecordFields) -> Job:
    return Job(
        **add_job_and_status_fields(job, fields),
        suspended=any(_get_values(job, spec.suspend)),
        pod_sets=tuple(pod_set for paths in spec.pod_sets for pod_set in _build_pod_sets(job, paths)),
    )
