"""Streaming CSV and NDJSON responses."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from types import NoneType
from typing import Any, Literal

import msgspec
from django.http import StreamingHttpResponse

Format = Literal["csv", "ndjson"]  # a `type` alias would add a schema to the OpenAPI document
CSV, NDJSON = "text/csv", "application/x-ndjson"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 - some locales also accept full-width forms
_SPECIAL_START_PATTERN = re.compile(r"\0[^\0a-zA-Z0-9]")  # in texts that each follow a NUL


type Columns[ItemT] = Mapping[str, Callable[[ItemT], Any]]


def stream_download[ItemT](
    file_stem: str, file_format: Format, batches: Iterable[Sequence[ItemT]], columns: Columns[ItemT]
) -> StreamingHttpResponse:
    """Stream `batches` as a file attachment."""
    chunks = (encode_batch(file_format, batch, columns) for batch in batches)
    return stream_chunks(file_stem, file_format, chunks, columns)


def stream_chunks(
    file_stem: str, file_format: Format, chunks: Iterable[bytes], column_names: Iterable[str]
) -> StreamingHttpResponse:
    """Like `stream_download`, for `chunks` from `encode_batch`."""

    def iter_content() -> Iterator[bytes]:  # unlike `chain`, a generator passes `close` on to `chunks`
        if file_format == "csv":  # without a BOM, Excel assumes a local code page
            yield _format_rows([map(_quote_cell, column_names)]).encode("utf-8-sig")
        yield from chunks

    content_type = f"{CSV}; charset=utf-8" if file_format == "csv" else NDJSON
    headers = {"Content-Disposition": f'attachment; filename="{file_stem}.{file_format}"'}
    return StreamingHttpResponse(iter_content(), content_type=content_type, headers=headers)


def encode_batch[ItemT](file_format: Format, batch: Sequence[ItemT], columns: Columns[ItemT]) -> bytes:
    """NDJSON has each complete item; CSV has one cell for each of `columns`."""
    if file_format == "ndjson":
        return msgspec.json.Encoder().encode_lines(batch)
    cells_by_column = [_format_column(list(map(get_value, batch))) for get_value in columns.values()]
    return _format_rows(zip(*cells_by_column, strict=True)).encode()


def _format_text(text: str) -> str:
    """Convert `text` to a CSV cell. Text that a spreadsheet would evaluate as a formula is escaped."""
    if not text[:1].isalnum() and (text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r"))):
        text = f"'{text}"
    return _quote_cell(text)


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return _format_text(value)
    if isinstance(value, datetime):
        return _format_times([value])[0]
    if isinstance(value, dict | list):
        return _quote_cell(msgspec.json.encode(value).decode())
    return "" if value is None else _quote_cell(str(value))


def _format_times(values: list[datetime | None]) -> list[str]:
    """Spreadsheets parse this format as a time, but treat RFC 3339 as text. `isoformat` is several times slower."""
    return [text[:19].replace("T", " ") if text else "" for text in msgspec.to_builtins(values)]


def _quote_cell(text: str) -> str:
    if "," in text or '"' in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def _needs_escaping(texts: Iterable[str]) -> bool:
    joined_text = "\0" + "\0".join(texts)
    return _quote_cell(joined_text) != joined_text or bool(_SPECIAL_START_PATTERN.search(joined_text))


def _format_column(values: list[Any]) -> Iterable[str]:
    """Convert `values` to cells. Most columns need no escaping, which is much cheaper to check for all at once."""
    all_types = set(map(type, values))
    types = all_types - {NoneType}
    if types <= {int, float}:
        return ["" if value is None else f"{value}" for value in values]
    if types == {str}:
        texts = [value or "" for value in values] if NoneType in all_types else values
        return map(_format_text, texts) if _needs_escaping(set(texts)) else texts
    if types == {datetime}:
        return _format_times(values)
    return map(_format_cell, values)


def _format_rows(rows: Iterable[Iterable[str]]) -> str:
    # `csv.writer` would take as long as reading and decoding the rows. Like it, quote a row of one empty cell.
    return "".join([(",".join(cells) or '""') + "\r\n" for cells in rows])
