"""One buffer for the values that live only within an operation, since operations never overlap."""

import itertools
import math

import torch
import triton

_ALIGNMENT = 256


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def take(self, *parts: tuple[torch.dtype, *tuple[int, ...]]) -> list[torch.Tensor]:
        """One operation's buffers, side by side, each by its type and shape. They hold anything.

        Growing moves all that were taken before, so it must come before any graph is captured.
        """
        sizes = [dtype.itemsize * math.prod(shape) for dtype, *shape in parts]
        padded = (triton.cdiv(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)
        *starts, end = itertools.accumulate(padded, initial=0)
        self.bytes.resize_(max(end, len(self.bytes)))
        return [
            self.bytes[start : start + size].view(dtype).view(shape)
            for (dtype, *shape), start, size in zip(parts, starts, sizes, strict=True)
        ]
