"""How fast the cores multiply one token by weights that no cache holds."""

import numpy as np

from tandem.backends.cpu.device import native, open_device
from tandem.backends.timer import median_seconds

_MOST_BYTES, _SIDE = 1 << 29, 2048


def matmul_bandwidth(threads: int | None, size: float) -> float:
    """Bytes a second, over up to `size`. Python's threads read memory a third slower than this."""
    device, ones = open_device(threads), np.ones(_SIDE**2, np.float16).view(np.uint8)
    count, no_bias = max(int(min(size, _MOST_BYTES)) // len(ones), 1), np.empty(0, np.float32)
    program, x, out = native.Program(device), native.Buffer(1, _SIDE), native.Buffer(1, _SIDE)
    x.array()[:] = 1
    for _ in range(count):
        matrix = native.Matrix(device, "F16", "F16", _SIDE, _SIDE, ones, no_bias)
        program.matmul(x, [native.Matmul(matrix, None, out)], False, 1)
    seconds = median_seconds(lambda: program.run_gathered(np.zeros(1, np.int32), 1))
    return count * len(ones) / seconds
