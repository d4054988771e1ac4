"""Recognises input that is not a file of Kubernetes objects."""

import re
from collections.abc import Iterable

import msgspec

from kueueui.cluster.kinds import resolve_kind_name
from kueueui.cluster.schema.base import ApiStruct
from kueueui.cluster.schema.decoding import get_decoder

_CAUSES_BY_SIGNATURE = {
    rb"(?s).{257}ustar {0,2}\0": "the file is a tar archive; extract it and pass the directory",
    rb"PK\x03\x04": "the file is a ZIP archive; extract it and pass the directory",
    rb"BZh[1-9]1AY": "the file is compressed with bzip2; decompress it, or use gzip",
    rb"\xfd7zXZ\0": "the file is compressed with xz; decompress it, or use gzip",
    rb"\x28\xb5\x2f\xfd": "the file is compressed with Zstandard; decompress it, or use gzip",
    rb"SQLite format 3\0": "the file is a SQLite database; save a cluster with `kueueui snapshot`",
    rb'\{"kueueui":"': "the file is a kueueui backup; load it with `kueueui restore`",
}
_KIND_FIELD = re.compile(rb"""\bkind["']?\s*:\s*["']?(\w+)""")


class _Item(ApiStruct, frozen=True):
    kind: str = ""


class _Document(_Item, frozen=True):
    items: list[_Item] | None = None
    object: _Item | None = None


def describe_unsupported_format(head: bytes) -> str | None:
    """Return the cause for an InputError if `head`, the start of a file, has the signature of another format."""
    return next((cause for signature, cause in _CAUSES_BY_SIGNATURE.items() if re.match(signature, head)), None)


def has_mirrored_objects(data: bytes, documents: Iterable[msgspec.Raw | bytes]) -> bool:
    """Whether a file that failed to load was meant to hold objects of a mirrored kind, so must not be skipped."""
    try:
        kind_names = set()
        for raw in documents:
            decoded = get_decoder(_Document | list[_Document]).decode(raw)
            for document in decoded if isinstance(decoded, list) else [decoded]:
                kind_names |= {item.kind for item in (document, document.object, *(document.items or ())) if item}
    except ValueError:  # a syntax error or another structure, so only the text can be searched
        kind_names = {name.decode() for name in _KIND_FIELD.findall(data.replace(b"\0", b""))}
    return any(name == "List" or resolve_kind_name(name.removesuffix("List")) for name in kind_names)
