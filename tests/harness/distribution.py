"""Groups and orders the tests for xdist's `--dist loadgroup --no-loadscope-reorder`."""

import pytest

# Path prefixes by group, slowest first. One worker runs a group, so the session fixtures of its tests start once.
_GROUPS = {
    "sample_dashboard": ("tests/browser/test_every_page", "tests/browser/test_morph", "tests/browser/test_tutorial"),
    "recorded_cluster": ("tests/cli/test_cluster_reader", "tests/deploy/test_compose", "tests/mirror/test_serve"),
    "old_cluster": ("tests/actions/", "tests/harness/", "tests/mirror/test_client"),
    "bench": ("tests/bench/",),
    "upgrade": ("tests/deploy/test_upgrade",),
}
_SERVER_FIXTURES = {"serve", "module_serve", "postgresql", "start_cluster", "module_start_cluster"}


def _get_group_name(item: pytest.Item) -> str:
    """A file that is in no group is a group of its own, so its module fixtures start once."""
    path = item.nodeid.partition("::")[0]
    return next((name for name, prefixes in _GROUPS.items() if path.startswith(prefixes)), path)


def group_and_sort_items(items: list[pytest.Item]) -> None:
    """Put the groups that start servers first. The others are short, so the workers finish at about the same time."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_group_name(item)))
    server_groups = (_get_group_name(item) for item in items if _SERVER_FIXTURES.intersection(item.fixturenames))
    indexes = {name: index for index, name in enumerate(dict.fromkeys((*_GROUPS, *server_groups)))}
    items.sort(key=lambda item: (indexes.get(_get_group_name(item), len(indexes)), item.path))
