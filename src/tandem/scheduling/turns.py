"""Where streams do better to take turns in a smaller step than to share a larger one.

A step pays for whole tiles of rows, so one of 33 streams can take a third longer than one of 32.
If each of the 33 skips one step in 33, all of them get their tokens sooner.
"""

from collections.abc import Mapping

_LEAST_GAIN = 1.02
"""Less may be the clock's noise."""


def turns_for(step_seconds: Mapping[int, float]) -> dict[int, int]:
    """From the sizes that steps are padded to: for a count of streams, a faster step's size.

    Attention may be left out of the seconds, since a token pays the same for it in any step.
    """
    turns, sizes = {}, sorted(step_seconds)
    for count in range(1, max(sizes, default=0) + 1):
        own = count / step_seconds[next(size for size in sizes if size >= count)]
        # No stream then skips two steps in a row.
        rates = {size: size / step_seconds[size] for size in sizes if count / 2 <= size < count}
        if max(rates.values(), default=0) > own * _LEAST_GAIN:
            turns[count] = max(rates, key=rates.__getitem__)
    return turns
