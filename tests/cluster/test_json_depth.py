import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kueueui.cluster.files import json_depth

STRINGS = st.text('"\\[]{}n\n', max_size=6)
VALUES = st.recursive(STRINGS, lambda items: st.lists(items, max_size=3) | st.dictionaries(STRINGS, items, max_size=3))


def get_depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(get_depth, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.integers(1, 9))
def test_depth_ignores_brackets_in_strings_at_any_chunk_size(value, chunk_bytes):
    data, depth = json.dumps([value]).encode(), get_depth([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_depth, "_CHUNK_BYTES", chunk_bytes)
        assert not json_depth.exceeds_depth(data, depth)
        assert json_depth.exceeds_depth(data, depth - 1)
