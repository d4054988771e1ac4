"""The priority class page."""

import math

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope
from kueueui.diagnosis.rules.priority import SYSTEM_CRITICAL_PRIORITY
from kueueui.verdicts.queries.priority_classes import MISSING_CLASS_CODES, list_class_usage
from kueueui.web.polling import enable_polling, get_mirror_status


def _apply_log_scale(value: int) -> float:
    # Priorities range from negative values to two billion, and most are small.
    return math.copysign(math.log10(1 + abs(value)), value)


@enable_polling(interval=5)
def list_priority_classes(request: HttpRequest) -> HttpResponse:
    usages = list_class_usage(get_scope(request))
    scaled_classes = [(usage, _apply_log_scale(usage.value)) for usage in usages if usage.value is not None]
    axis_values = [0, *(scaled_value for _, scaled_value in scaled_classes)]
    axis_minimum, axis_maximum = min(axis_values), max(axis_values)

    def format_offset(scaled_value: float) -> str:
        return f"{100 * (scaled_value - axis_minimum) / (axis_maximum - axis_minimum or 1):.1f}%"

    unread_kinds = [kind for kind in MISSING_CLASS_CODES if kind in get_mirror_status(request).coverage.unread]
    context = {
        "classes": [(usage, format_offset(scaled_value)) for usage, scaled_value in scaled_classes],
        "missing_classes": [usage for usage in usages if usage.value is None and usage.kind not in unread_kinds],
        "unread_kinds": unread_kinds,
        "zero_offset": format_offset(0),
        "critical_priority": SYSTEM_CRITICAL_PRIORITY,
    }
    return render(request, "priority_classes.html", context)
