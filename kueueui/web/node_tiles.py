"""Draws the nodes of a topology domain as a grid of cells, with one SVG path for each color."""

from collections import defaultdict
from typing import NamedTuple
from urllib.parse import urlencode

from kueueui.formatting import format_number
from kueueui.simulation.capacity.node_map import Domain

_CELL_SIZE, _CELL_PITCH = 12, 14
_NARROW_COLUMNS, _WIDE_COLUMNS = 8, 64
_MAX_NARROW_NODES = 96


class Tile(NamedTuple):
    name: str
    query: str
    amounts: dict[str, str]
    node_count: int
    width: int
    height: int
    paths: list[tuple[str, str]]  # CSS class and path data
    is_wide: bool


def build_domain_query(path: tuple[str, ...]) -> str:
    return "?" + urlencode({"domain": path}, doseq=True)


def format_amounts(domain: Domain) -> dict[str, str]:
    """Return the nonzero amounts of `domain`, in whole units."""
    return {name: format_number(amount / 1000, 1) for name, amount in domain.amounts_by_state.items() if amount}


def build_tile(domain: Domain) -> Tile:
    """Fill each cell from the bottom with what is used. The color of the rest gives the node's state."""
    node_count = len(domain.nodes)
    is_wide = node_count > _MAX_NARROW_NODES
    column_count = _WIDE_COLUMNS if is_wide else _NARROW_COLUMNS
    commands: dict[str, list[str]] = defaultdict(list)
    for index, node in enumerate(domain.nodes):
        y, x = (offset * _CELL_PITCH for offset in divmod(index, column_count))
        # A cordoned or unready node keeps half of its cell, so that its state shows even when it is full.
        max_height = _CELL_SIZE if node.load.is_schedulable else _CELL_SIZE // 2
        used_height = (
            round(max_height * node.used_amount / node.allocatable_amount, 1) if node.allocatable_amount else 0
        )
        if used_height < _CELL_SIZE:
            state = node.state if node.allocatable_amount or not node.load.is_schedulable else "cordoned"
            commands[state].append(f"M{x} {y}h{_CELL_SIZE}v{_CELL_SIZE - used_height:g}H{x}z")
        if used_height:
            commands["used"].append(f"M{x} {y + _CELL_SIZE}h{_CELL_SIZE}v-{used_height:g}H{x}z")
    return Tile(
        name=domain.path[-1] if domain.path else "",
        query=build_domain_query(domain.path),
        amounts=format_amounts(domain),
        node_count=node_count,
        width=min(node_count, column_count) * _CELL_PITCH,
        height=-(-node_count // column_count) * _CELL_PITCH,
        paths=[(css_class, "".join(items)) for css_class, items in commands.items()],
        is_wide=is_wide,
    )
