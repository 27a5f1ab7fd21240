"""Kernels that only move data."""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import wait_for_inputs, widen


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
