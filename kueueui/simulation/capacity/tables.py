"""Formats offers for the terminal and the pages."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from kueueui.formatting import format_amount, format_count
from kueueui.records.capacity import Offer

_MODE_LABELS = {"own-quota": "Within its own quota", "borrowing": "By borrowing", "preempting": "By preempting"}


class OfferRow(NamedTuple):
    offer: Offer
    mode: str
    priority: str  # empty for the default
    largest_pod: str
    gangs: list[str]  # one for each pod size

    @property
    def no_gang_text(self) -> str:
        return "-" if self.offer.largest_pod else "none"


def format_level(label: str) -> str:
    """Shorten a node label such as "cloud.example.com/topology-rack" to "rack"."""
    return "node" if label == "kubernetes.io/hostname" else label.rpartition("/")[2].rpartition("topology-")[2]


def build_offer_row(offer: Offer, resource: str) -> OfferRow:
    return OfferRow(
        offer=offer,
        mode=_MODE_LABELS[offer.mode],
        priority=f"{offer.priority_class.name} ({offer.priority:,})" if offer.priority_class else "",
        largest_pod=format_amount(resource, round(offer.largest_pod * 1000)) if offer.largest_pod else "none",
        gangs=list(_iter_gang_texts(offer, resource)),
    )


def _iter_gang_texts(offer: Offer, resource: str) -> Iterator[str]:
    for pod_size, group in groupby(offer.gangs, key=lambda gang: gang.pod_size):
        largest, *confined = group
        text = f"{format_count(largest.pod_count, 'pod')} of {format_amount(resource, round(pod_size * 1000))}"
        limits = [f"{gang.pod_count:,} in one {format_level(gang.topology_level or '')}" for gang in confined]
        if limits and confined[-1].pod_count == largest.pod_count:  # the lowest level holds them all
            limits = [f"all in one {format_level(confined[-1].topology_level or '')}"] if largest.pod_count > 1 else []
        yield f"{text} ({', '.join(limits)})" if limits else text
