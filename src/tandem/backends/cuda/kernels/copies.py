"""Kernels that only move data."""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs, widen
from tandem.backends.cuda.layout import PICK_FIELDS


@triton.jit
def widen_kernel(source, out, size, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """FP8 weights as BF16, unscaled, for cuBLAS."""
    wait_for_inputs(CHAINED)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, widen(tl.load(source + places, places < size)), places < size)


@triton.jit(do_not_specialize=["count"])
def scatter_kernel(out, patch, count, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """`patch` holds `count` places, then their values."""
    wait_for_inputs(CHAINED)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, values = tl.load(patch + at, at < count), tl.load(patch + count + at, at < count)
    tl.store(out + places, values.to(tl.int32), at < count)


@triton.jit
def _copy_row(source_and_target, source_row, target_row, WIDTH: tl.constexpr):
    source, target = source_and_target
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(source + source_row * WIDTH + columns, columns < WIDTH)
    tl.store(target + target_row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def pick_kernel(
    picks,
    residuals,
    attended,
    squares,
    squares_stride,
    HIDDEN: tl.constexpr,
    ATTENDED: tl.constexpr,
    NORMS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """One block per pick: gathers its token's rows, and clears its sums of squares."""
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    pick = tl.program_id(0)
    token = tl.maximum(tl.load(picks + pick * PICK_FIELDS), 0).to(tl.int64)
    _copy_row(residuals, token, pick, HIDDEN)
    _copy_row(attended, token, pick, ATTENDED)
    norms = tl.arange(0, triton.next_power_of_2(NORMS))
    tl.store(squares + norms * squares_stride + pick, 0, norms < NORMS)
