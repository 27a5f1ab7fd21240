"""x [rows, inputs] times row-major weights [outputs, inputs], then a fused epilogue.

A block owns a tile of the result and sums the inputs in order. So any tile shape gives the same
bits, and one kernel serves one row or thousands. With few rows the time goes to reading the
weights: tiles are narrow so that every processor streams its own, and the epilogue costs no further
kernel.

Triton's tensors have powers of 2 as sides, so a tile of 144 rows is bands of 128 and 16 that share
each load of the weights. With a hundred rows or so, narrow tiles would each read all of x; the
grid's third axis then splits the inputs among wider tiles, and `epilogue_kernel` adds their sums
up.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import narrow, start_next_kernel, wait_for_inputs, widen
from tandem.backends.cuda.kernels.epilogues import read_linear
from tandem.backends.cuda.kernels.unpacking import as_float, unpack_tile

ROW_TILES_PER_SWEEP = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows", "early"])
def matmul_kernel(
    x,
    x_for_second_band,
    x_for_third_band,
    weights,
    rows,
    outputs,
    inputs,
    span,
    early,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WHOLE_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BULK: tl.constexpr,
    CHAINED: tl.constexpr,
    PACKED: tl.constexpr = None,
    x_scales=None,
    BESIDE_ADAPTERS: tl.constexpr = False,
):
    """Quantized weights come with their `PACKED` layout, and rows in FP8 with `x_scales`.

    `BESIDE_ADAPTERS`, x is ready from the start, and only the epilogue waits; see `low_rank.py`.
    """
    # Blocks that run together cover a compact patch, so their operands stay in L2.
    sweep, block = tl.program_id(1), tl.program_id(0)
    height = tl.minimum(tl.cdiv(rows, M) - sweep * ROW_TILES_PER_SWEEP, ROW_TILES_PER_SWEEP)
    first_m, first_n = (sweep * ROW_TILES_PER_SWEEP + block % height) * M, block // height * N
    wait_for_inputs(CHAINED and not BESIDE_ADAPTERS)
    if early:
        start_next_kernel(CHAINED)
    if first_n >= outputs:
        return

    # A small tile has the registers to ask for the epilogue's operands now, and hide their latency.
    SMALL: tl.constexpr = M * N <= 2048 and _band_count(M) == 1 and not BESIDE_ADAPTERS
    if SMALL:
        place = first_m + tl.arange(0, M), first_n + tl.arange(0, N), rows, outputs
        operands = read_linear(place, linear), READ(place, epilogue)

    sources, totals = (x, x_for_second_band, x_for_third_band), ()
    for band in tl.static_range(_band_count(M)):
        totals += (zero_sums(_band_height(M, band), N, TRANSPOSED),)
    start = tl.program_id(2) * span
    end = tl.minimum(start + span, inputs)
    tl.assume(start < end)  # Given a path around the loop, ptxas may not overlap the matmuls.
    for first_k in range(start, end, K):
        if PACKED is None:
            w = load_tile(weights, first_n, first_k, outputs, inputs, N, K, WHOLE_K, BULK)
        else:
            lines = first_n + tl.arange(0, N)
            w = unpack_tile(weights, lines, lines < outputs, first_k, K, PACKED)
        before, totals = totals, ()
        for band in tl.static_range(_band_count(M)):
            top = first_m + _band_top(M, band)
            a = load_tile(
                sources[band], top, first_k, rows, inputs, _band_height(M, band), K, WHOLE_K, BULK
            )
            totals += (multiply_add(a, w, before[band], TRANSPOSED, PACKED),)

    wait_for_inputs(CHAINED and BESIDE_ADAPTERS)
    start_next_kernel(CHAINED)
    if x_scales is not None:
        before, totals = totals, ()
        for band in tl.static_range(_band_count(M)):
            m = first_m + _band_top(M, band) + tl.arange(0, _band_height(M, band))
            scales = tl.load(x_scales + m, m < rows, 0.0)
            totals += (before[band] * (scales[None, :] if TRANSPOSED else scales[:, None]),)
    if SMALL:
        FINISH(totals[0].T if TRANSPOSED else totals[0], first_n, place, linear, operands, epilogue)
    else:
        for band in tl.static_range(_band_count(M)):
            corner = first_m + _band_top(M, band), first_n, rows, outputs
            _finish_in_parts(totals[band], corner, linear, epilogue, READ, FINISH, TRANSPOSED)


@triton.jit(do_not_specialize=["rows", "early"])
def one_row_kernel(
    x,
    weights,
    rows,
    outputs,
    early,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    INPUTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A tile of one row, with its inputs split among the threads and no tensor cores.

    The first stages of its weights set out for the registers before the wait, so the memory stays
    busy while the kernel before it ends. Fetching them into L2 instead gains nothing.
    """
    WHOLE_K: tl.constexpr = INPUTS % K == 0
    PARTS: tl.constexpr = 2 // weights.dtype.element_ty.itemsize
    m, first_n = tl.program_id(0) % rows, tl.program_id(0) // rows * N
    ring, row = (), ()
    for first_k in tl.static_range(0, min(STAGES * K, INPUTS), K):
        ring += (load_tile(weights, first_n, first_k, outputs, INPUTS, N, K, WHOLE_K, ONCE=True),)
    if early:
        start_next_kernel(CHAINED)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    place = m + tl.arange(0, 1), first_n + tl.arange(0, N), rows, outputs
    operands = read_linear(place, linear), READ(place, epilogue)
    k = tl.arange(0, K // PARTS)[None, :]
    k += k // 8 * 8 * (PARTS - 1)
    for first_k in tl.static_range(0, INPUTS, K):
        for first in tl.static_range(first_k, first_k + 8 * PARTS, 8):
            row += (tl.load(x + m * INPUTS + first + k, (k < INPUTS - first) | WHOLE_K, 0.0),)
    tl.debug_barrier()  # Or ptxas moves each load down to its use, and waits for each.
    sums = tl.zeros((N, K // PARTS), tl.float32)
    for step in tl.static_range(len(row) // PARTS):
        w = _in_eights(ring[step])
        for part in tl.static_range(PARTS):
            given = row[step * PARTS + part].to(tl.float32) * (2.0**100 if PARTS == 2 else 1.0)
            sums = tl.fma(w[part].to(tl.float32), given, sums)
        if (step + STAGES) * K < INPUTS:
            ahead = (step + STAGES) * K
            ring += (load_tile(weights, first_n, ahead, outputs, INPUTS, N, K, WHOLE_K, ONCE=True),)
    total = tl.sum(sums, 1)[None, :] * (2.0**20 if PARTS == 2 else 1.0)
    FINISH(total, first_n, place, linear, operands, epilogue)


@triton.jit
def _in_eights(w):
    """A thread loads 16 bytes at once: 8 inputs, but 16 weights in FP8."""
    if w.dtype == tl.uint8:
        SHAPE: tl.constexpr = (w.shape[0], w.shape[1] // 2)
        # Sign, exponent and mantissa go to their places in a float32, which is 2^120 too small.
        tiny = w.to(tl.int8, bitcast=True).to(tl.int32) << 20
        both = tl.reshape(as_float(tiny & -0x78100000), (w.shape[0], w.shape[1] // 16, 2, 8))
        first, second = tl.split(tl.permute(both, (0, 1, 3, 2)))
        parts = tl.reshape(first, SHAPE), tl.reshape(second, SHAPE)
    else:
        parts = (w,)
    return parts


@triton.jit(do_not_specialize=["rows"])
def epilogue_kernel(
    sums,
    rows,
    outputs,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The epilogue alone, of a matmul that lies in `sums` [SPLITS, rows, outputs]."""
    first_n = tl.program_id(1) * N
    m, n = tl.program_id(0) * M + tl.arange(0, M), first_n + tl.arange(0, N)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    place, inside = (m, n, rows, outputs), (m < rows)[:, None] & (n < outputs)[None, :]
    operands = read_linear(place, linear), READ(place, epilogue)
    sums += m.to(tl.int64)[:, None] * outputs + n[None, :]
    total = tl.load(sums, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * rows * outputs, inside, 0.0)
    FINISH(total, first_n, place, linear, operands, epilogue)


@triton.jit
def narrow_rows_kernel(x, out, scales, INPUTS: tl.constexpr, CHAINED: tl.constexpr):
    """A block takes a row to FP8. Its scale is a power of 2, which costs a float no precision."""
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(INPUTS))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    values = tl.load(x + row * INPUTS + k, k < INPUTS, 0.0).to(tl.float32)
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    exponent = tl.maximum((largest + 0x1FFFFF >> 23) - 8, 1)  # The largest FP8 is 1.75 * 2^8.
    inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
    tl.store(out + row * INPUTS + k, narrow(values * inverse, tl.uint8), k < INPUTS)
    scale = tl.where(largest < 0x7F800000, exponent << 23, largest)  # Or a NaN would be lost.
    tl.store(scales + row, scale.to(tl.float32, bitcast=True))


@triton.constexpr_function
def _band_count(height):
    return height.bit_count()


@triton.constexpr_function
def _band_top(height, band):
    """The sum of the height's `band` highest bits."""
    return sum([1 << bit for bit in range(9, -1, -1) if height >> bit & 1][:band])


@triton.constexpr_function
def _band_height(height, band):
    return [1 << bit for bit in range(9, -1, -1) if height >> bit & 1][band]


@triton.jit
def multiply_add(a, w, total, TRANSPOSED: tl.constexpr, PACKED: tl.constexpr = None):
    """Tensor cores want their long side on the left, which with few rows is the weights."""
    total = tl.dot(widen(w), a.T, total) if TRANSPOSED else tl.dot(a, widen(w).T, total)
    if TRANSPOSED and (w.dtype == tl.uint8 or PACKED is not None):
        # Hopper reads widened weights from registers while later instructions run, and Triton 3.6
        # lets the next step overwrite those. Any use of the sums makes it wait first.
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total


@triton.jit
def zero_sums(M: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr):
    return tl.zeros((N, M) if TRANSPOSED else (M, N), tl.float32)


@triton.jit
def load_tile(
    matrix,
    first_line,
    first_k,
    lines,
    inputs,
    LINES: tl.constexpr,
    K: tl.constexpr,
    WHOLE_K: tl.constexpr,
    BULK: tl.constexpr = False,
    ONCE: tl.constexpr = False,
):
    """L2 drops what is read `ONCE` first, and so keeps what the next step needs again."""
    if BULK:
        tile = matrix.load([first_line, first_k])
    else:
        line, k = first_line + tl.arange(0, LINES), tl.arange(0, K)
        inside = (line < lines)[:, None]
        if not WHOLE_K:
            inside &= (k < inputs - first_k)[None, :]
        pointers = matrix + line.to(tl.int64)[:, None] * inputs + k[None, :]
        tile = tl.load(
            pointers + first_k, inside, 0.0, eviction_policy="evict_first" if ONCE else ""
        )
    return tile


@triton.jit
def _finish_in_parts(
    total,
    corner,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """A large tile's epilogue would not fit in the registers at once."""
    first_m, first_n, rows, outputs = corner
    HALF: tl.constexpr = total.shape[1] // 2
    if total.numel > 8192 and HALF > 16:
        halves = tl.reshape(total, (total.shape[0], 2, HALF))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        _finish_in_parts(left, corner, linear, epilogue, READ, FINISH, TRANSPOSED)
        middle = (first_m + HALF, first_n) if TRANSPOSED else (first_m, first_n + HALF)
        _finish_in_parts(right, middle + corner[2:], linear, epilogue, READ, FINISH, TRANSPOSED)
    else:
        tile = total.T if TRANSPOSED else total
        m, n = first_m + tl.arange(0, tile.shape[0]), first_n + tl.arange(0, tile.shape[1])
        place = m, n, rows, outputs
        FINISH(
            tile,
            first_n,
            place,
            linear,
            (read_linear(place, linear), READ(place, epilogue)),
            epilogue,
        )
