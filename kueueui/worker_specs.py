"""Parses the NAME=PATH pairs of `--worker` and KUEUEUI_WORKERS."""

import re
from collections.abc import Iterable

_NAME_PATTERN = re.compile(r"[a-z0-9](?:[-.a-z0-9]{0,251}[a-z0-9])?")


def parse_worker_specs(specs: Iterable[str]) -> dict[str, str]:
    """Return the paths by MultiKueueCluster name. Raises ValueError."""
    paths: dict[str, str] = {}
    for spec in specs:
        name, _, path = spec.strip().partition("=")
        if not (path and _NAME_PATTERN.fullmatch(name)):
            raise ValueError(f'expected NAME=PATH, where NAME is a MultiKueueCluster\'s, but got "{spec}"')
        if name in paths:
            raise ValueError(f'the worker "{name}" is given twice')
        paths[name] = path
    return paths
