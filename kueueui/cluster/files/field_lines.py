"""Finds the line of a field in a manifest file. Only errors need it, so the file is parsed again on first use."""

from contextlib import suppress
from functools import cached_property

lazy import yaml

from kueueui.cluster.files.decoder import Batch, InputFile
from kueueui.cluster.validation.fields import FieldPath


class LineFinder:
    def __init__(self, file: InputFile) -> None:
        self._file = file

    def find_line(self, batch: Batch, index: int, path: FieldPath) -> int:
        """Return the line of the field at `path` in item `index` of `batch`, or of its closest existing ancestor."""
        if batch.line:
            item_path = (*batch.path, index) if batch.is_list else batch.path
            return _find_node_line(self._documents.get(batch.line), (*item_path, *path)) or batch.line
        item = bytes(batch.items[index])
        line_in_item = _find_node_line(_compose_documents(item).get(1), path) or 1
        return self._file.get_line_number(self._file.data.find(item)) + line_in_item - 1

    @cached_property
    def _documents(self) -> dict[int, yaml.Node]:
        return _compose_documents(self._file.data)


def _compose_documents(data: bytes) -> dict[int, yaml.Node]:
    """Return the documents by their first line. The decoder has already limited the depth of `data`."""
    documents = {}
    with suppress(yaml.YAMLError):
        for node in yaml.compose_all(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            documents[node.start_mark.line + 1] = node
    return documents


def _find_node_line(node: yaml.Node | None, path: FieldPath) -> int | None:
    if node is None:
        return None
    marked = node
    for segment in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(segment, int) and segment < len(node.value):
            marked = node = node.value[segment]
        elif isinstance(node, yaml.MappingNode) and (
            entries := [entry for entry in node.value if entry[0].value == str(segment)]
        ):
            marked, node = entries[-1]
        else:
            break
    return int(marked.start_mark.line) + 1
