"""Distributions of wait times as strings, with one character per wait. A percentile is within 1% of the exact one."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import repeat

_EXACT_SECONDS = 50  # up to here, a character's code point is the wait in seconds
_GROWTH = 1.02  # beyond, each code point stands for this multiple of the previous one's wait
_MAX_SORTED_COUNT = 100
_MIN_SEARCHED_RUN_LENGTH = 1000  # the mean length from which a search in each run costs less than passes over all


def encode_wait(seconds: float) -> str:
    if seconds <= _EXACT_SECONDS:
        return chr(round(max(0, seconds)))
    return chr(_EXACT_SECONDS + round(math.log(seconds / _EXACT_SECONDS, _GROWTH)))


def _decode_wait(code: int) -> float:
    return code if code <= _EXACT_SECONDS else round(_EXACT_SECONDS * _GROWTH ** (code - _EXACT_SECONDS))


def compute_percentiles(runs: Sequence[str]) -> tuple[float, float] | tuple[None, None]:
    """Return the median and the 90th percentile, in seconds. Each of `runs` is a sorted string of encoded waits."""
    if not (wait_count := len(waits := "".join(runs))):
        return None, None
    indexes = get_percentile_indexes(wait_count)
    if wait_count <= _MAX_SORTED_COUNT:
        sorted_waits = sorted(waits)
        codes = [ord(sorted_waits[index]) for index in indexes]
    elif wait_count < len(runs) * _MIN_SEARCHED_RUN_LENGTH:
        codes = _scan_from_estimates(runs, waits, indexes)
    else:
        all_codes = range(ord(max(run[-1:] for run in runs)) + 1)
        codes = [bisect_right(all_codes, index, key=partial(_count_waits_up_to, runs)) for index in indexes]
    lower, upper, p90 = map(_decode_wait, codes)
    return (lower + upper) / 2, p90


def _count_waits_up_to(runs: Sequence[str], code: int) -> int:
    return sum(map(bisect_right, runs, repeat(chr(code))))


def _scan_from_estimates(runs: Sequence[str], waits: str, indexes: Sequence[int]) -> list[int]:
    """Return the codes at `indexes` of `sorted(waits)`, which are `runs` joined.

    A sample gives a code that is near each. `str.count` is fast enough to step from there to the exact one.
    """
    sample = sorted(waits[:: math.isqrt(len(waits)) // 2])
    codes: list[int] = []
    sample_index = code = end_index = 0  # `end_index` is the number of waits up to and including `code`
    for index in indexes:
        if (new_sample_index := index * len(sample) // len(waits)) > sample_index + 1 or not codes:
            sample_index, code = new_sample_index, ord(sample[new_sample_index])
            end_index = _count_waits_up_to(runs, code)
        while end_index <= index:
            code += 1
            end_index += waits.count(chr(code))
        while (start_index := end_index - waits.count(chr(code))) > index:
            code, end_index = code - 1, start_index
        codes.append(code)
    return codes


def get_percentile_indexes(count: int) -> tuple[int, int, int]:
    """Return the indexes of the two middle values and of the 90th percentile, among `count` sorted values."""
    return (count - 1) // 2, count // 2, math.ceil(count * 9 / 10) - 1
