"""x [rows, inputs] times row-major weights [outputs, inputs], then a fused ending.

A block owns a tile of the result and sums the inputs in order. So any tile shape gives the same
bits, and one kernel serves one row or thousands. With few rows the time goes to reading the
weights: tiles are narrow so that every processor streams its own, and the ending costs no further
kernel.

Given no weights, the kernel takes `x` as a product that cuBLAS has made, and only applies the
ending.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs, widen
from tandem.backends.cuda.kernels.endings import read_linear

ROW_TILES_PER_SWEEP = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows", "early"])
def product_kernel(
    x,
    weights,
    rows,
    outputs,
    inputs,
    early,
    linear,
    ending,
    READ: tl.constexpr,
    END: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WHOLE_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BULK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    # Blocks that run together cover a compact patch, so their operands stay in L2.
    sweep, block = tl.program_id(1), tl.program_id(0)
    height = tl.minimum(tl.cdiv(rows, M) - sweep * ROW_TILES_PER_SWEEP, ROW_TILES_PER_SWEEP)
    first_m, first_n = (sweep * ROW_TILES_PER_SWEEP + block % height) * M, block // height * N
    m, n = first_m + tl.arange(0, M), first_n + tl.arange(0, N)
    wait_for_inputs(CHAINED)
    if early:
        start_next_kernel(CHAINED)
    if first_n >= outputs:
        return

    # A small tile has the registers to ask for the ending's operands now, and hide their latency.
    place = m, n, rows, outputs
    if M * N <= 2048:
        operands = read_linear(place, linear), READ(place, ending)
    if weights is None:
        inside = (m < rows)[:, None] & (n < outputs)[None, :]
        total = tl.load(x + m.to(tl.int64)[:, None] * outputs + n[None, :], inside, 0.0)
    else:
        k = tl.arange(0, K)
        if not BULK:
            x_tile = x + m.to(tl.int64)[:, None] * inputs + k[None, :]
            w_tile = (
                weights + tl.minimum(n, outputs - 1).to(tl.int64)[:, None] * inputs + k[None, :]
            )
        total = tl.zeros((N, M) if TRANSPOSED else (M, N), tl.float32)
        for first_k in range(0, inputs, K):
            if BULK:
                a, w = x.load([first_m, first_k]), weights.load([first_n, first_k])
            elif WHOLE_K:
                a, w = tl.load(x_tile + first_k, (m < rows)[:, None]), tl.load(w_tile + first_k)
            else:
                inside = (k < inputs - first_k)[None, :]
                a = tl.load(x_tile + first_k, (m < rows)[:, None] & inside, 0.0)
                w = tl.load(w_tile + first_k, inside, 0.0)
            # Tensor cores want their long side on the left, which with few rows is the weights.
            total = tl.dot(widen(w), a.T, total) if TRANSPOSED else tl.dot(a, widen(w).T, total)
        if TRANSPOSED:
            total = total.T

    start_next_kernel(CHAINED)
    if M * N <= 2048:
        END(total, first_n, place, linear, operands, ending)
    else:
        _end_in_parts(total, m, first_n, rows, outputs, linear, ending, READ, END)


@triton.jit
def _end_in_parts(
    total, m, first_n, rows, outputs, linear, ending, READ: tl.constexpr, END: tl.constexpr
):
    """A large tile's ending would not fit in the registers at once."""
    M: tl.constexpr = total.shape[0]
    N: tl.constexpr = total.shape[1]
    if M * N > 8192 and N > 32:
        left, right = tl.split(tl.permute(tl.reshape(total, (M, 2, N // 2)), (0, 2, 1)))
        _end_in_parts(left, m, first_n, rows, outputs, linear, ending, READ, END)
        _end_in_parts(right, m, first_n + N // 2, rows, outputs, linear, ending, READ, END)
    else:
        place = m, first_n + tl.arange(0, N), rows, outputs
        operands = read_linear(place, linear), READ(place, ending)
        END(total, first_n, place, linear, operands, ending)
