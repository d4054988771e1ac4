"""The list of quota holders on a waiting job's page."""

import pytest

from tests import builders
from tests.web.helpers import get_links, get_page_text, store_objects


@pytest.mark.parametrize(("holder_count", "expected"), [(8, "CPU 2 more jobs"), (40, "At least 34 more jobs")])
def test_truncated_list_counts_and_links_to_remaining_holders(admin, holder_count, expected):
    holders = (
        builders.build_admitted_workload(f"h{index}", cpu=f"{8000 // holder_count}m") for index in range(holder_count)
    )
    store_objects(*holders, builders.build_workload("next"))
    response = admin.get("/jobs/team/workload/next/")
    assert expected in get_page_text(response)
    assert "/queues/pool/#holders" in get_links(response)
