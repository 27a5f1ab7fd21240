"""Adapters: up @ down @ x, with the factors in each row's own slot.

Nothing is sorted. A block takes a tile of rows, and masks out those of other slots. So grids are
fixed, and a step reads the factors that it uses once for each tile. A row's sums have one order,
whatever else is in its tile. Slots are written before the chain begins, so both kernels ask for
their factors before they wait.

`shrink_kernel` starts the next kernel only once x is ready, and `expand_kernel` does so at once.
The matmul of the same x can then run beside them, and wait just before its epilogue.

The matrices of one matmul, such as gate and up, are its PARTS. Their `down` factors are stacked,
and their `up` factors arranged as the weights' rows are, with `parts` saying whose each row is.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import prefetch, start_next_kernel, wait_for_inputs


@triton.jit
def _slots_of_tile(slots, rows, M: tl.constexpr):
    """Its rows, and for each its slot counted from 0, or -1."""
    m = tl.program_id(0) * M + tl.arange(0, M)
    if slots is None:
        own = tl.where(m < rows, 0, -1)
    else:
        own = tl.load(slots + m, m < rows, 0).to(tl.float32).to(tl.int32) - 1
    return m.to(tl.int64), own


@triton.jit(do_not_specialize=["rows"])
def shrink_kernel(
    x,
    slots,
    down,
    sums,
    rows,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    SPAN: tl.constexpr,
    M: tl.constexpr,
    R: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """sums [rows, spans, RANKS] = x @ down [slot, RANKS, INPUTS], over each span of the inputs."""
    SPANS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    m, own = _slots_of_tile(slots, rows, M)
    mine = own == tl.program_id(2)
    if tl.max(mine.to(tl.int32)) == 0:
        if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
            wait_for_inputs(CHAINED)
        return
    span, first_r = tl.program_id(1) % SPANS, tl.program_id(1) // SPANS * R
    down += (tl.program_id(2) * RANKS + first_r).to(tl.int64) * INPUTS
    if CHAINED and INPUTS % 8 == 0:  # The spans' blocks fetch these lines together.
        prefetch(down + span * SPAN * R, tl.minimum(SPAN, INPUTS - span * SPAN) * R)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    r, total = tl.arange(0, R)[None, :], tl.zeros((M, R), tl.float32)
    for first in range(0, SPAN, K):
        k = span * SPAN + first + tl.arange(0, K)
        values = tl.load(x + m[:, None] * INPUTS + k[None, :], mine[:, None] & (k < INPUTS), 0.0)
        factors = tl.load(down + r * INPUTS + k[:, None], (k < INPUTS)[:, None], 0.0)
        total = tl.dot(values, factors, total)
    tl.store(sums + (m[:, None] * SPANS + span) * RANKS + first_r + r, total, mine[:, None])


@triton.jit(do_not_specialize=["rows"])
def expand_kernel(
    sums,
    slots,
    up,
    parts,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPANS: tl.constexpr,
    M: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """out [rows, OUTPUTS] = sums @ up [slot, OUTPUTS, RANK]. Rows with no adapter get zeros."""
    start_next_kernel(CHAINED)
    first_n = tl.program_id(1) * N
    n = first_n + tl.arange(0, N)
    part = tl.load(parts + n, n < OUTPUTS, -1)
    m, own = _slots_of_tile(slots, rows, M)
    first_slot, end_slot = tl.min(tl.where(own < 0, 2**30, own)), tl.max(own) + 1
    if CHAINED:
        for slot in range(first_slot, end_slot):
            start = up + (tl.cast(slot, tl.int64) * OUTPUTS + first_n) * RANK
            prefetch(start, tl.minimum(N, OUTPUTS - first_n) * RANK)
    wait_for_inputs(CHAINED)

    spans = tl.arange(0, triton.next_power_of_2(SPANS))[None, :]
    starts = (m[:, None] * SPANS + spans) * PARTS * RANK
    written = (own >= 0)[:, None] & (spans < SPANS)
    total = tl.zeros((M, N), tl.float32)
    for first in tl.range(0, RANK, R, num_stages=1):
        r, lows = first + tl.arange(0, R), ()
        for index in tl.static_range(PARTS):
            # In one load: Triton would pass each of several through shared memory.
            places = sums + (starts + index * RANK)[:, :, None] + r[None, None, :]
            lows += (tl.sum(tl.load(places, written[:, :, None], 0.0), 1).to(tl.bfloat16),)
        for slot in tl.range(first_slot, end_slot, num_stages=3):
            lines = up + (tl.cast(slot, tl.int64) * OUTPUTS + n)[None, :] * RANK + r[:, None]
            factors = tl.load(lines, (n < OUTPUTS)[None, :], 0.0)
            for index in tl.static_range(PARTS):
                low = tl.where((own == slot)[:, None], lows[index], tl.zeros_like(lows[index]))
                if PARTS == 1:
                    total = tl.dot(low, factors, total)
                else:
                    total = tl.where((part == index)[None, :], tl.dot(low, factors, total), total)
    inside = (m < rows)[:, None] & (n < OUTPUTS)[None, :]
    tl.store(out + m[:, None] * OUTPUTS + n[None, :], total.to(tl.bfloat16), inside)
