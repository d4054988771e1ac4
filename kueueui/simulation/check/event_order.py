"""The orders in which Kueue's scheduler and controllers can respond to one change, since they run concurrently."""

from typing import Literal, NamedTuple

from kueueui.scheduler.cycle import StopOrder


class EventOrder(NamedTuple):
    """The defaults are the usual order, in which a cycle takes milliseconds and stopping a job takes seconds."""

    # The cycles before the batched retry of inadmissible Workloads, which follows the change by a second. With None,
    # it follows the last cycle that changes a head.
    retry_cycle: int | None = None
    stops_before_retry: bool = False  # the first preemption targets stop within that second
    retries_before_stops: bool = False  # later retries precede the stop of the remaining targets
    stop_order: StopOrder = StopOrder.LATEST_FIRST
    # When the drained Workloads of a resumed queue rejoin it, relative to the attempts of its other Workloads.
    drained_rejoin: Literal["before-attempts", "after-attempts", "after-stops"] = "after-attempts"
    drains_gradually: bool = False  # the jobs of a draining queue release their quota one at a time
    scan_offset: int = 0  # the index in each ScanCycle at the time of the change


USUAL_ORDER = EventOrder()
OTHER_ORDERS = (
    EventOrder(retry_cycle=0),
    EventOrder(stop_order=StopOrder.EARLIEST_FIRST, drains_gradually=True),
    EventOrder(stop_order=StopOrder.TOGETHER, scan_offset=1),
    EventOrder(stops_before_retry=True, drained_rejoin="after-stops"),
    EventOrder(retries_before_stops=True, drained_rejoin="before-attempts", scan_offset=2),
    EventOrder(retry_cycle=1, retries_before_stops=True, stop_order=StopOrder.EARLIEST_FIRST, scan_offset=1),
)
