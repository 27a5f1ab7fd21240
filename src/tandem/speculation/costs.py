"""How long a step takes by its number of tokens, from the steps that have just run."""

from bisect import bisect_left

_LIFETIME = 400
"""In recorded steps. Contexts grow and other processes come and go, so old figures mislead."""


class StepCosts:
    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._recorded_at: dict[int, int] = {}
        self._sizes: list[int] = []
        self._clock = 0

    def record(self, tokens: int, seconds: float) -> None:
        before = self._seconds.get(tokens, seconds)
        # Disturbances only ever add time, so a lower figure is believed sooner than a higher.
        self._seconds[tokens] = before + (seconds - before) * (0.5 if seconds < before else 0.2)
        self._clock = self._recorded_at[tokens] = self._clock + 1
        oldest = self._clock - _LIFETIME
        if self._clock % 64 == 0:
            self._seconds = {
                n: s for n, s in self._seconds.items() if self._recorded_at[n] > oldest
            }
        if self._clock % 64 == 0 or len(self._sizes) != len(self._seconds):
            self._sizes = sorted(self._seconds)

    def seconds(self, tokens: int) -> float:
        """For a size not seen lately, the least that it could take, so that it gets tried.

        A step costs no less than a smaller one, and no less per token than a larger one.
        """
        if tokens in self._seconds:
            return self._seconds[tokens]
        index, sizes = bisect_left(self._sizes, tokens), self._sizes
        least = self._seconds[sizes[index - 1]] if index else 0.0
        if index < len(sizes):
            return max(least, self._seconds[sizes[index]] * tokens / sizes[index])
        # Past every measured size, trust that only so far: assume the worst for the rest.
        return least * max(1.0, tokens / (sizes[-1] + 2)) if sizes else 0.0

    def knows(self, tokens: int) -> bool:
        return tokens in self._seconds
