"""Kernels for quantized weights alone. Tiles are `matmul.py`'s, and the layout `unpacking.py`'s."""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.epilogues import read_linear
from tandem.backends.cuda.kernels.unpacking import (
    as_float,
    as_nibbles,
    read_codes,
    read_pair,
    read_scales,
    row_words,
    unpack_tile,
)


@triton.jit(do_not_specialize=["rows", "early"])
def packed_row_kernel(
    x,
    weights,
    rows,
    outputs,
    early,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    L: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """As `matmul.one_row_kernel`."""
    m, first_n = tl.program_id(0) % rows, tl.program_id(0) // rows * N
    lines = first_n, outputs, (0,)
    ring = start_row(weights, lines, N, K // 32, STAGES, L)
    if early:
        start_next_kernel(CHAINED)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    place = m + tl.arange(0, 1), first_n + tl.arange(0, N), rows, outputs
    operands = read_linear(place, linear), READ(place, epilogue)
    total = finish_row(x + m * L.inputs, weights, lines, ring, (), N, K // 32, L)
    FINISH(total, first_n, place, linear, operands, epilogue)


@triton.jit
def start_row(
    weights, lines, N: tl.constexpr, G: tl.constexpr, STAGES: tl.constexpr, L: tl.constexpr
):
    """The first steps' weights. In a step, each of `G` threads takes 32 inputs of `N` outputs.

    `lines` is the first output, their bound, and the first lines of matrices that stand side by
    side, as a token's experts do.
    """
    ring = ()
    for first in tl.static_range(0, min(STAGES * G, len(lines[2]) * L.inputs // 32), G):
        ring += (_load_blocks(weights, lines, first, N, G, L),)
    return ring


@triton.jit
def finish_row(x, weights, lines, ring, shares, N: tl.constexpr, G: tl.constexpr, L: tl.constexpr):
    """Sums [1, N], in which each matrix counts by its share, if there are any.

    Masked, a code is a subnormal float32, so it needs no conversion. `x` is made larger instead.
    """
    BLOCKS: tl.constexpr = len(lines[2]) * L.inputs // 32
    STAGES: tl.constexpr = len(ring)
    x, row = x.to(tl.pointer_type(tl.int32)), ()
    for first in tl.static_range(0, BLOCKS, G):
        blocks = first + tl.arange(0, G)
        for j in tl.static_range(4):
            row += (_load_words(x, 16 * blocks + 4 * j, blocks < BLOCKS, 4),)
    tl.debug_barrier()  # Or ptxas moves each load down to its use, and waits for each.

    total = tl.zeros((N, G), tl.float32)
    for step in tl.static_range(len(row) // 4):
        if len(shares):
            own = _add_blocks(tl.zeros_like(total), ring[step], row[4 * step : 4 * step + 4], L)
            total = tl.fma(own, _of_matrix(shares, step * G + tl.arange(0, G), L)[None, :], total)
        else:
            total = _add_blocks(total, ring[step], row[4 * step : 4 * step + 4], L)
        if (step + STAGES) * G < BLOCKS:
            ring += (_load_blocks(weights, lines, (step + STAGES) * G, N, G, L),)
    return tl.sum(total, 1)[None, :]


@triton.jit(do_not_specialize=["first_line"])
def unpack_kernel(
    weights,
    first_line,
    count,
    out,
    INPUTS: tl.constexpr,
    L: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """So many lines to BF16, for cuBLAS."""
    n, first_k = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(0) * K
    values = unpack_tile(weights, first_line + n, n < count, first_k, K, L)
    wait_for_inputs(CHAINED)
    k = first_k + tl.arange(0, K)[None, :]
    tl.store(out + n[:, None] * INPUTS + k, values, (n < count)[:, None] & (k < INPUTS))


@triton.jit
def reorder_kernel(x, order, out, INPUTS: tl.constexpr, K: tl.constexpr, CHAINED: tl.constexpr):
    """A row's inputs, in the order of a matrix's columns."""
    start, k = tl.program_id(0).to(tl.int64) * INPUTS, tl.program_id(1) * K + tl.arange(0, K)
    sources = tl.load(order + k, k < INPUTS, 0)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    tl.store(out + start + k, tl.load(x + start + sources), k < INPUTS)


@triton.jit
def _of_matrix(values, blocks, L: tl.constexpr):
    """For each block of 32 inputs, the value of the matrix that it lies in."""
    found = tl.zeros(blocks.shape, tl.int32) + values[0]
    for index in tl.static_range(1, len(values)):
        found = tl.where(blocks >= index * L.inputs // 32, values[index], found)
    return found


@triton.jit
def _load_blocks(
    weights, place, FIRST: tl.constexpr, N: tl.constexpr, G: tl.constexpr, L: tl.constexpr
):
    """A row of words from each table for each output and block of 32 inputs."""
    BLOCKS: tl.constexpr = L.inputs // 32
    END: tl.constexpr = len(place[2]) * BLOCKS
    blocks = FIRST + tl.arange(0, N * G) % G
    lines = tl.minimum(place[0] + tl.arange(0, N * G) // G, place[1] - 1).to(tl.int64)
    lines += _of_matrix(place[2], blocks, L)
    inside = blocks < END if FIRST + G > END else blocks >= 0
    if END > BLOCKS:
        blocks %= BLOCKS
    low = _load_words(weights[0], (lines * BLOCKS + blocks) * L.low, inside, L.low)
    high, factors = low, low
    if L.high:
        high = _load_words(weights[1], (lines * BLOCKS + blocks) * L.high, inside, L.high)
    bit = blocks * 32 // L.group * L.scale_bits
    starts = lines * row_words(L.inputs, L.group, L.scale_bits) + bit // 32
    entries = _load_words(weights[2], starts, inside, 1)
    if L.factors:
        factors = _load_words(
            weights[3], lines * row_words(L.inputs, 256, 32) + blocks // 8, inside, 1
        )
    return low, high, entries, factors, (bit % 32)[:, None]


@triton.jit
def _add_blocks(total, loaded, x, L: tl.constexpr):
    low, high, entries, factors, shifts = loaded
    SHAPE: tl.constexpr = (total.shape[0], total.shape[1], 4)
    PAIRS: tl.constexpr = min(L.group // 8, 4)
    if L.high:
        high = as_nibbles(high, None, L.high)
    first, second = read_codes(as_nibbles(low, None, L.low), high, L)
    first, second = tl.reshape(first, SHAPE), tl.reshape(second, SHAPE)
    for group in tl.static_range(4 // PAIRS):
        sums, plain = tl.zeros(SHAPE, tl.float32), tl.zeros(x[0].shape, tl.float32)
        for j in tl.static_range(group * PAIRS, group * PAIRS + PAIRS):
            even, odd = as_float(x[j] << 16), as_float(x[j] & -0x10000)
            if L.exponent_bits:
                pairs = read_pair(first, second, j // 2, j % 2, L)
                sums = tl.fma(as_float(pairs << 16), even[None] * 2.0**100, sums)
                sums = tl.fma(as_float(pairs & -0x10000), odd[None] * 2.0**100, sums)
            else:
                sums = _add_code(sums, first, second, even, j, 0, L)
                sums = _add_code(sums, first, second, odd, j, 1, L)
            plain += even + odd
        scale, minimum, zero = read_scales(entries >> shifts + group * L.scale_bits, factors, L)
        scale, sums = tl.reshape(scale, total.shape), tl.sum(sums, 2)
        if L.exponent_bits:
            total = tl.fma(sums * 2.0 ** (28 - 2 ** (L.exponent_bits - 1)), scale, total)
        else:
            plain, zero = tl.sum(plain, 1)[None, :], tl.reshape(zero, total.shape).to(tl.float32)
            total = tl.fma(tl.fma(sums, 2.0**49, -zero * plain), scale, total)
            if L.minimums:
                total = tl.fma(tl.reshape(minimum, total.shape), plain, total)
    return total


@triton.jit
def _add_code(sums, first, second, x, J: tl.constexpr, H: tl.constexpr, L: tl.constexpr):
    """A code stays where it is, if that is in the 24 bits that count as a multiple of 2^-149."""
    BYTES: tl.constexpr = L.level_bits > 4
    PLACE: tl.constexpr = (
        8 * J if L.table is not None else 16 * H + (J // 2 * 8 if BYTES else 4 * J)
    )
    DOWN: tl.constexpr = 8 * (PLACE >= 24)
    word = second if (H if L.table is not None else J % 2 * BYTES) else first
    code = word >> DOWN & (2**L.level_bits - 1 << PLACE - DOWN)
    return tl.fma(as_float(code), x[None] * 2.0 ** (100 + DOWN - PLACE), sums)


@triton.jit
def _load_words(table, starts, inside, COUNT: tl.constexpr):
    """The hint keeps each row in a thread of its own, as in every other table."""
    places = tl.max_contiguous(starts[:, None] + tl.arange(0, COUNT)[None, :], [1, COUNT])
    return tl.load(table + places, inside[:, None], 0)
