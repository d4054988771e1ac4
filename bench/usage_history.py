"""Fill a dashboard's database with a year of usage totals: `python -m bench.usage_history NAMESPACE_COUNT`."""

import random
import sys
import time

import django

from kueueui.time_ranges import DAY, HOUR, get_day_start
from kueueui.verdicts.store import usage_totals
from kueueui.verdicts.store.usage_totals import PeriodTables, Totals, encode_tables, join_key
from kueueui.verdicts.store.wait_distribution import encode_wait

DAY_COUNT = 395
DISTINCT_DAY_COUNT = 7
JOBS_PER_NAMESPACE_PER_DAY = 5
RESOURCES = ("cpu", "memory", "nvidia.com/gpu")


def build_day(namespace_count: int, rng: random.Random) -> PeriodTables:
    """Every namespace runs and waits every day. Four share each ClusterQueue."""
    groups, idle = Totals(), Totals()
    for index in range(namespace_count):
        queue = f"queue-{index // 4}"
        names = f"tenant-{index}", f"team-{index}", queue, f"cohort-{index // 40}"
        key, quota_key = join_key((*names, "a100", "", "")), join_key((queue, "a100"))
        for resource in RESOURCES:
            held = groups.sums[usage_totals.HELD_PREFIX + resource][key] = rng.uniform(1, 99) * HOUR
            groups.sums[usage_totals.BORROWED_PREFIX + resource][key] = held * rng.random()
            groups.sums[usage_totals.EVICTED_PREFIX + resource][key] = held * rng.random() / 10
            idle.sums[usage_totals.NOMINAL_PREFIX + resource][quota_key] = 16 * DAY
            idle.sums[usage_totals.IDLE_PREFIX + resource][quota_key] = rng.uniform(0, 16) * DAY
        groups.sums[usage_totals.JOB_COUNT][key] = JOBS_PER_NAMESPACE_PER_DAY
        groups.waits[key] = [encode_wait(rng.lognormvariate(6, 2)) for _ in range(JOBS_PER_NAMESPACE_PER_DAY)]
        for cause in ("quota-in-use", "pods-starting"):
            groups.sums[usage_totals.WAIT_PREFIX + cause][join_key((*names, "", "", ""))] = rng.uniform(0, DAY)
    return PeriodTables(groups.build_table(), idle.build_table())


def store_year(namespace_count: int) -> None:
    from kueueui.verdicts.models import UsagePeriod
    from kueueui.verdicts.store.usage_periods import update_totals

    rng, now = random.Random(1), time.time()
    days = [encode_tables(build_day(namespace_count, rng)) for _ in range(DISTINCT_DAY_COUNT)]
    UsagePeriod.objects.all().delete()
    for age in range(1, DAY_COUNT + 1):
        start, (summary, body) = get_day_start(now) - age * DAY, days[age % DISTINCT_DAY_COUNT]
        columns = {"is_month": False, "is_final": True, "group_count": 2 * namespace_count}
        UsagePeriod.objects.create(start=start, end=start + DAY, summary=summary, body=body, **columns)
    update_totals(now, retention_cutoff=now - 30 * DAY)


if __name__ == "__main__":
    django.setup()
    store_year(int(sys.argv[1]))
