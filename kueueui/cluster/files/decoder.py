"""Extracts Kubernetes objects from JSON or YAML files of single objects, Lists, arrays or watch events."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import IO, Annotated

import msgspec

from kueueui.cluster.files.foreign import describe_unsupported_format, has_mirrored_objects
from kueueui.cluster.files.json_depth import exceeds_depth
from kueueui.cluster.files.pasted_text import find_special_space, find_terminal_text
from kueueui.cluster.kinds import Kind, find_kind, get_kind
from kueueui.cluster.schema.base import ApiStruct, Time
from kueueui.cluster.schema.decoding import get_decoder
from kueueui.cluster.schema.yaml import MAX_DEPTH, YamlError, parse_yaml_documents
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import VersionSource

MAX_SNAPSHOT_BYTES = 2 * 2**30
STANDARD_INPUT = "-"
_GZIP_MAGIC = b"\x1f\x8b"
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*["}]')
_CONTINUE_TOKEN = re.compile(rb'"continue"\s*:\s*"[^"]')
_NOT_AN_OBJECT = "expected a Kubernetes object, with apiVersion and kind"


class InputError(ValueError):
    """A file cannot be read. The message has the file name, the line number if known, and the cause."""

    def __init__(self, name: str, cause: str, line: int | None = None) -> None:
        super().__init__(f"{name}, line {line}: {cause}" if line else f"{name}: {cause}")
        self.name, self.cause, self.line = name, cause, line


class InstallationHeader(ApiStruct, frozen=True):
    """The fields of a KueueInstallation. A snapshot omits the container arguments that they come from."""

    version: str = ""
    source: VersionSource = "api-versions"
    feature_gates: dict[str, bool] = {}
    replica_start_times: dict[str, float] = {}


class SnapshotHeader(ApiStruct, frozen=True):
    """Metadata that `kueueui snapshot` writes, because a List cannot distinguish an empty kind from an unread one."""

    taken_at: Time = None
    listed: tuple[str, ...] = ()
    unread: dict[str, str] = {}
    namespaces: tuple[str, ...] | None = None
    kueue: InstallationHeader | None = None


class _TypeMeta(ApiStruct, frozen=True):
    api_version: str = ""
    kind: str = ""


class _Envelope(ApiStruct, frozen=True):
    """The top-level fields that distinguish a single object, a List and a watch event."""

    api_version: str = ""
    kind: str = ""
    items: list[msgspec.Raw] | None = None
    kueueui: SnapshotHeader | None = None
    metadata: msgspec.Raw = msgspec.Raw()
    # A watch event's fields. They are Raw because other objects may have a "type" of any JSON type.
    type: msgspec.Raw = msgspec.Raw()
    object: msgspec.Raw = msgspec.Raw()
    at: Annotated[Timestamp, msgspec.Meta(ge=0, lt=10**11)] | None = None


@dataclass(slots=True)
class Batch:
    """The objects of one document."""

    items: Sequence[msgspec.Raw | bytes]
    line: int | None = None  # None for JSON, where `InputFile.build_error` computes it on demand
    item_type: tuple[str, str] = ("", "")  # the apiVersion and kind that a typed list omits from its items
    event_type: str = ""  # "ADDED", "MODIFIED" or "DELETED", for a watch event
    timestamp: Timestamp | None = None
    header: SnapshotHeader | None = None
    is_truncated: bool = False  # a page of a list that has further pages
    path: tuple[str | int, ...] = ()  # within the document, of the single object or of the list of items
    is_list: bool = False


@dataclass
class InputFile:
    name: str
    data: bytes = field(repr=False)
    is_in_directory: bool = False  # found by searching a directory, not named by the user
    has_typed_scalars: bool = False  # see `parse_yaml_documents`

    def iter_batches(self) -> Iterator[Batch]:
        try:
            if (encoding := json.detect_encoding(self.data)) != "utf-8":  # msgspec reads only plain UTF-8
                self.data = self.data.decode(encoding).encode()
            for line, raw in self._iter_documents():
                yield from self._iter_document_batches(line, raw)
        except YamlError as error:
            raise InputError(self.name, *find_terminal_text(self.data) or (error.cause, error.line)) from None
        except UnicodeDecodeError as error:
            raise InputError(self.name, f"the file is not valid {error.encoding.upper()}") from None

    def iter_typed_items(self, batch: Batch) -> Iterator[tuple[Kind | None, str, str, msgspec.Raw | bytes]]:
        """Yield (Kind or None if it is not mirrored, apiVersion, kind name, JSON) for each item of `batch`."""
        decode_type_meta = get_decoder(_TypeMeta).decode
        resolved_types: dict[_TypeMeta, tuple[Kind | None, str, str]] = {}
        for item in batch.items:
            try:
                type_meta = decode_type_meta(item)
            except msgspec.ValidationError, UnicodeDecodeError:
                raise self.build_error(batch.line, item) from None
            if not (resolved := resolved_types.get(type_meta)):
                api_version, kind_name = (type_meta.api_version, type_meta.kind) if type_meta.kind else batch.item_type
                if not (api_version and kind_name):
                    raise self.build_error(batch.line, item)
                resolved = resolved_types[type_meta] = find_kind(api_version, kind_name), api_version, kind_name
            if resolved[2] == "Configuration" and resolved[1].startswith("config.kueue.x-k8s.io/"):
                yield get_kind("ConfigMap"), "v1", "ConfigMap", _wrap_in_config_map(bytes(item))
            else:
                yield *resolved, item

    def is_foreign(self) -> bool:
        """Whether this file, which failed to load, is an unrelated file in a directory such as a must-gather."""

        def iter_raw_documents() -> Iterator[msgspec.Raw | bytes]:
            yield from (raw for _, raw in self._iter_documents())

        return self.is_in_directory and not has_mirrored_objects(self.data, iter_raw_documents())

    def build_error(self, line: int | None, item: msgspec.Raw | bytes, cause: str = _NOT_AN_OBJECT) -> InputError:
        if cause == _NOT_AN_OBJECT and line and (terminal_text := find_terminal_text(self.data)):
            return InputError(self.name, *terminal_text)
        return InputError(self.name, cause, line or self.get_line_number(self.data.find(item)))

    def get_line_number(self, offset: int) -> int:
        return self.data.count(b"\n", 0, max(offset, 0)) + 1

    def _iter_documents(self) -> Iterable[tuple[int | None, msgspec.Raw | bytes]]:
        """Return each document as JSON, with its first line number if the file is YAML."""
        if not _JSON_START.match(self.data):
            if special_space := find_special_space(self.data):
                raise InputError(self.name, *special_space)
            documents = parse_yaml_documents(self.data, self.has_typed_scalars)
            return ((line, msgspec.json.encode(value)) for line, value in documents)
        if exceeds_depth(self.data, MAX_DEPTH):
            raise InputError(self.name, f"the JSON is nested too deeply: the limit is {MAX_DEPTH} levels")
        try:
            return zip(repeat(None), get_decoder(msgspec.Raw).decode_lines(self.data))
        except msgspec.DecodeError as error:
            if not (match := re.fullmatch(r"(.*) \(byte (\d+)\)", str(error))):
                last_line = self.get_line_number(len(self.data.rstrip()))
                raise InputError(self.name, "the JSON is truncated", last_line) from None
            syntax_error = match[1], self.get_line_number(int(match[2]))
            raise InputError(self.name, *find_terminal_text(self.data) or syntax_error) from None

    def _iter_document_batches(self, line: int | None, raw: msgspec.Raw | bytes, *path: int) -> Iterator[Batch]:
        try:
            document = get_decoder(_Envelope | list[msgspec.Raw]).decode(raw)
        except msgspec.ValidationError as error:
            cause = '"at" must be seconds since 1970' if str(error).endswith("$.at`") else _NOT_AN_OBJECT
            raise self.build_error(line, raw, cause) from None
        if isinstance(document, list):
            for index, item in enumerate(document):
                yield from self._iter_document_batches(line, item, *path, index)
        elif document.kind.endswith("List") or (not document.kind and document.items is not None):
            item_type = document.api_version, document.kind.removesuffix("List")
            is_truncated = bool(_CONTINUE_TOKEN.search(document.metadata))
            yield Batch(
                document.items or (),
                line,
                item_type,
                header=document.kueueui,
                is_truncated=is_truncated,
                path=(*path, "items"),
                is_list=True,
            )
        elif document.kind or not document.object:
            yield Batch([raw], line, path=path)
        elif (event_type := bytes(document.type).decode().strip('"')) not in ("BOOKMARK", "ERROR"):
            yield Batch([document.object], line, event_type=event_type, timestamp=document.at, path=(*path, "object"))


def _wrap_in_config_map(configuration: bytes) -> bytes:
    """Return the ConfigMap that Kustomize generates from Kueue's bare `Configuration` file."""
    namespace = msgspec.json.decode(configuration).get("namespace") or "kueue-system"
    metadata = {"name": "kueue-manager-config", "namespace": namespace}
    return msgspec.json.encode(
        {"metadata": metadata, "data": {"controller_manager_config.yaml": configuration.decode()}}
    )


def read_stream(name: str, stream: IO[bytes], max_bytes: int) -> InputFile:
    """Read and, if gzipped, decompress `stream`. Raises InputError as soon as either size exceeds `max_bytes`."""

    def read_limited(source: IO[bytes] | gzip.GzipFile) -> bytes:
        content = io.BytesIO()
        while chunk := source.read(2**22):
            if not content.tell() and (cause := describe_unsupported_format(chunk)):
                raise InputError(name, cause)
            content.write(chunk)
            if content.tell() > max_bytes:
                raise InputError(name, f"the file exceeds the limit of {max_bytes >> 20:,} MiB")
        return content.getvalue()

    data = read_limited(stream)
    if not data.startswith(_GZIP_MAGIC):
        return InputFile(name, data)
    try:
        return InputFile(name, read_limited(gzip.GzipFile(fileobj=io.BytesIO(data))))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(name, f"the gzip data is corrupt: {error}") from None


def open_files(paths: Sequence[str | Path], max_bytes: int = MAX_SNAPSHOT_BYTES) -> Iterator[InputFile]:
    """Yield each file in `paths`. A directory yields the JSON and YAML files under it, sorted by path."""
    for input_path in paths:
        if str(input_path) == STANDARD_INPUT:
            yield read_stream("standard input", sys.stdin.buffer, max_bytes)
            continue
        try:
            is_directory = Path(input_path).is_dir()
            for path in _find_input_files(Path(input_path)) if is_directory else [Path(input_path)]:
                with path.open("rb") as stream:
                    file = read_stream(str(path), stream, max_bytes)
                file.is_in_directory = is_directory
                yield file
        except OSError as error:
            raise InputError(str(error.filename or input_path), error.strerror or str(error)) from None


def _find_input_files(directory: Path) -> list[Path]:
    paths = sorted(
        path
        for path in directory.rglob("*")
        if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.is_file()
    )
    if not paths:
        raise InputError(str(directory), "the directory contains no JSON or YAML file")
    return paths
