"""Finding a string in text that arrives in pieces."""

from collections.abc import Sequence


def undecided_tail(text: str, targets: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that more text could make into a target."""
    earliest = len(text)
    for target in targets:
        start = text.find(target[0], max(0, len(text) - len(target) + 1), earliest)
        while start >= 0 and not target.startswith(text[start:]):
            start = text.find(target[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class StopScanner:
    """Passes text on until a stop string is complete, holding back what may be the start of one."""

    __slots__ = ("_held", "_include_stop", "_stops", "found")

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def push(self, new_text: str) -> str:
        text = self._held + new_text
        # The stop that ends first wins, however the text was cut into pieces.
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            end, start = min(hits)
            self.found, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        cut = undecided_tail(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
