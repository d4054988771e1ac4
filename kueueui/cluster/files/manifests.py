"""Reads and validates the manifests that a user checks before submitting them."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.files.decoder import InputError, InputFile, open_files, read_stream
from kueueui.cluster.files.field_lines import LineFinder
from kueueui.cluster.normalize import encode_valid_object, normalize_manifest
from kueueui.cluster.validation.fields import FieldPath, Violation, format_path, parse_path
from kueueui.records.base import CreationError, MalformedObject, Record
from kueueui.records.check_result import RejectedObject
from kueueui.records.jobs import Job
from kueueui.records.pods import Pod
lazy from kueueui.cluster.validation.manifest import MAX_VIOLATIONS, validate_manifest

MAX_MANIFEST_BYTES = 4 * 2**20
MAX_MANIFESTS = 500
_NAMESPACE_NAME = re.compile("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
# `kueueui check --server` sends only the allowlisted fields, so it validates first and sends the result in this field.
_ERRORS_FIELD = "kueueuiErrors"


class Manifests(NamedTuple):
    records: list[Record]  # in input order; the name falls back to generateName
    skipped: list[str]  # the kinds that do not affect admission, such as "v1 Secret"
    objects: list[bytes]  # the records' objects as JSON, with only the allowlisted fields and the validation's result
    rejected: list[RejectedObject]  # invalid objects, except the jobs that have a record with `creation_errors`

    def raise_if_rejected(self) -> Self:
        """Raise InputError for the first rejected object."""
        if first := next(iter(self.rejected), None):
            raise InputError(first.file, f"{first.kind} {first.name or 'with no name'}: {first.message}", first.line)
        return self


class SourceObject(NamedTuple):
    """An object of the input, as kubectl would send it."""

    kind: kinds.Kind
    api_version: str
    data: bytes
    record: Record
    file_name: str
    find_line: Callable[[FieldPath], int]

    def decode_manifest(self) -> dict[str, object]:
        """The items of a typed list have no apiVersion and kind of their own."""
        type_meta = {"apiVersion": self.api_version, "kind": self.kind.name}
        return msgspec.json.decode(self.data, type=dict[str, object]) | type_meta


class Validation(NamedTuple):
    violations: Sequence[Violation] = ()
    defaulted: bytes | None = None  # the object as the API server would store it


type Validator = Callable[[Sequence[SourceObject]], Iterable[Validation]]


class _ValidatedObject(msgspec.Struct):
    errors: Annotated[tuple[CreationError, ...], msgspec.Meta(max_length=100)] | None = msgspec.field(
        default=None, name=_ERRORS_FIELD
    )


def validate_offline(sources: Sequence[SourceObject]) -> Iterator[Validation]:
    for source in sources:
        is_exempt = source.record.terminating or _read_sent_errors(source) is not None
        yield Validation(() if is_exempt else validate_manifest(source.decode_manifest()))


def skip_validation(sources: Sequence[SourceObject]) -> Iterable[Validation]:
    return [Validation()] * len(sources)


def read_manifests(
    data: bytes, name: str, namespace: str = "default", validate: Validator = validate_offline
) -> Manifests:
    """Parse `data`. `name` is the file name for errors, and `namespace` is the default.

    Raises InputError for a syntax error, or if no object can be checked.
    """
    return _parse_manifests([read_stream(name, io.BytesIO(data), MAX_MANIFEST_BYTES)], namespace, validate)


def read_manifest_files(
    paths: Sequence[str | Path], namespace: str, validate: Validator = validate_offline
) -> Manifests:
    return _parse_manifests(open_files(paths, MAX_MANIFEST_BYTES), namespace, validate)


def _parse_manifests(files: Iterable[InputFile], namespace: str, validate: Validator) -> Manifests:
    sources: list[SourceObject] = []
    skipped: dict[str, None] = {}
    file_names = []
    for file in files:
        file_names.append(file.name)
        for source in _iter_objects(file, namespace):
            if isinstance(source, str):
                skipped[source] = None
            elif len(sources) == MAX_MANIFESTS:
                raise InputError(
                    file.name, f"at most {MAX_MANIFESTS} objects can be checked at once", source.find_line(())
                )
            else:
                sources.append(source)
    manifests = Manifests([], list(skipped), [], [])
    for source, validation in zip(sources, validate(sources), strict=True):
        _add_object(manifests, source, validation)
    if manifests.records:
        return manifests
    manifests.raise_if_rejected()
    suffix = f", only {', '.join(skipped)}" if skipped else ""
    raise InputError(", ".join(file_names), f"the input contains no job, queue or class that Kueue reads{suffix}")


def _iter_objects(file: InputFile, namespace: str) -> Iterator[SourceObject | str]:
    """Yield each object of `file`, or its apiVersion and kind if it does not affect admission."""
    file.has_typed_scalars = True
    line_finder = LineFinder(file)
    for batch in file.iter_batches():
        for index, (kind, api_version, kind_name, item) in enumerate(file.iter_typed_items(batch)):
            if kind is None and (intended := _find_intended_kind(api_version, kind_name)):
                suggestion = f'did you mean the {intended.name} of the API group "{intended.group}"?'
                raise file.build_error(batch.line, item, f"there is no {api_version} {kind_name}; {suggestion}")
            if kind and (record := normalize_manifest(kind, item, api_version, namespace)):
                find_line = partial(line_finder.find_line, batch, index)
                yield SourceObject(kind, api_version, bytes(item), record, file.name, find_line)
            else:
                yield f"{api_version} {kind_name}"


def _find_intended_kind(api_version: str, name: str) -> kinds.Kind | None:
    """Return the kind that a misspelled kind or apiVersion refers to, because skipping that job would pass the check.

    A kind in another API group, such as Volcano's Job, is not a misspelling.
    """
    intended = kinds.resolve_kind_name(name.strip())
    return intended if intended and api_version.rpartition("/")[0] in ("", intended.group) else None


def _read_sent_errors(source: SourceObject) -> tuple[CreationError, ...] | None:
    try:
        return msgspec.json.decode(source.data, type=_ValidatedObject).errors
    except msgspec.ValidationError:
        return None


def _find_record_violation(record: Record) -> Violation | None:
    """Return why `record` cannot be diagnosed at all."""
    if isinstance(record, MalformedObject):
        field, separator, reason = record.error.partition(": ")
        return Violation(parse_path(field), f"is not valid: {reason}") if separator else Violation((), record.error)
    if not record.name:
        return Violation(("metadata",), "needs a name or a generateName")
    if record.namespace and not _NAMESPACE_NAME.fullmatch(record.namespace):
        return Violation(("metadata", "namespace"), 'may contain only lower-case letters, digits and "-"')
    return None


def _add_object(manifests: Manifests, source: SourceObject, validation: Validation) -> None:
    def convert_violation(violation: Violation) -> CreationError:
        prefix = "" if violation.is_complete_message else format_path(violation.path)
        message, line = f"{prefix} {violation.message}".lstrip(), source.find_line(violation.path)
        return CreationError(
            message, source.file_name, line, violation.source, violation.feature, violation.unless_feature
        )

    record = source.record
    if validation.defaulted:
        record = normalize_manifest(source.kind, validation.defaulted, source.api_version, record.namespace) or record
    errors = _read_sent_errors(source) or tuple(map(convert_violation, validation.violations))
    rejections = [error for error in errors if error.source == "api-server"]
    if record_violation := _find_record_violation(record):
        rejections = [error for error in errors if error.source != "kueue"] or [convert_violation(record_violation)]
    elif isinstance(record, Job | Pod):
        record, rejections = replace(record, creation_errors=errors), []
    if rejections:
        manifests.rejected.extend(
            RejectedObject(record.kind, record.namespace or None, record.name, error.file, error.line, error.message)
            for error in rejections[:MAX_VIOLATIONS]
        )
        return
    allowlisted = msgspec.json.decode(encode_valid_object(source.kind, source.data, source.api_version))
    manifests.records.append(record)
    manifests.objects.append(msgspec.json.encode(allowlisted | {_ERRORS_FIELD: errors}))
