"""The embedding gather and RMSNorm.

RMSNorm has no pass of its own. Whoever writes the residual [tokens, hidden] also writes `normed`,
the residual times the next norm's weight, and adds to each token's sum of squares. The matmul that
reads `normed` scales its result by the inverse RMS afterwards.

The squares are rounded to multiples of 2^-26, and summed in float64. That is exact up to a row
norm of 11,585, so any number of blocks can reduce one row in any order, to the same bits. Beyond
it, where integers would soon overflow, their order shows in float32 about once in 10^8 rows.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import PAGE, start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.unpacking import unpack_tile
from tandem.backends.cuda.layout import HEADER


@triton.jit
def rounded_squares(values):
    return (values * values + 0.125 - 0.125).to(tl.float64)


@triton.jit
def inverse_rms(squares, size, eps):
    return tl.rsqrt(squares.to(tl.float32) / size + eps)


@triton.jit
def _find_rotation(token, position, rope, TURNED: tl.constexpr, out, HEAD_DIM: tl.constexpr):
    dims = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    rotation = tl.load(rope + position.to(tl.int64) * TURNED + dims, dims < TURNED)
    if TURNED < HEAD_DIM:  # The other pairs turn by no angle.
        rotation = tl.where(dims < TURNED, rotation, (1 - dims % 2).to(tl.float32))
    tl.store(out + token * HEAD_DIM + dims, rotation, dims < HEAD_DIM)


@triton.jit
def embed_kernel(
    step,
    rows,
    row_stride,
    row_tokens,
    table,
    norm,
    ropes,
    lags,
    residual,
    normed,
    squares,
    squares_stride,
    rotations,
    slots,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    NORMS: tl.constexpr,
    CHAINED: tl.constexpr,
    PACKED: tl.constexpr = None,
):
    """One block per token. Also looks up its KV slots and rotations; see `places.py`.

    Every program begins with it. One that has no embedding, or no norm after it, passes None. A
    later embedding passes nothing but its table.
    """
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    real = token < tl.load(step)  # The rest pad the step to its graph's size.
    row = rows + tl.load(step + HEADER + 2 * token, real, 0).to(tl.int64) * row_stride
    position = tl.load(step + HEADER + 2 * token + 1, real, 0)
    for index in tl.static_range(len(slots)):
        page = tl.load(row + slots[index][1] + position // PAGE)
        tl.store(slots[index][0] + token, tl.where(real, page * PAGE + position % PAGE, -1))
    for index in tl.static_range(len(ropes)):
        _find_rotation(
            token, position - tl.load(lags + token, real, 0), *ropes[index], *rotations[index]
        )

    norms = tl.arange(0, triton.next_power_of_2(NORMS))
    sums = tl.zeros(norms.shape, tl.float64)
    if residual is not None:  # Triton 3.6 cannot compare a tuple that holds None, as a table may.
        token_id = tl.load(row + row_tokens + position, real, 0).to(tl.int64)
        columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
        inside = columns < HIDDEN
        if PACKED is None:
            values = tl.load(table + token_id * HIDDEN + columns, inside, 0.0).to(tl.float32)
        else:
            line = token_id + tl.arange(0, 1)
            values = unpack_tile(table, line, line >= 0, 0, triton.next_power_of_2(HIDDEN), PACKED)
            values = tl.where(inside, tl.reshape(values, columns.shape).to(tl.float32), 0.0)
        values = (values * SCALE).to(tl.bfloat16).to(tl.float32)
        tl.store(residual + token * HIDDEN + columns, values.to(tl.bfloat16), inside)
        if norm is not None:
            weights = tl.load(norm + columns, inside)
            tl.store(normed + token * HIDDEN + columns, (values * weights).to(tl.bfloat16), inside)
            sums = tl.where(norms == 0, tl.sum(rounded_squares(values)), 0.0)
    if squares is not None:
        tl.store(squares + norms * squares_stride + token, sums, norms < NORMS)


@triton.jit
def rms_norm_kernel(x, norm, eps, out, HIDDEN: tl.constexpr, CHAINED: tl.constexpr):
    """One block per row: the whole norm, where no matmul's epilogue can finish it."""
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    row, inside = tl.program_id(0).to(tl.int64), columns < HIDDEN
    weights = tl.load(norm + columns, inside)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    values = tl.load(x + row * HIDDEN + columns, inside, 0.0).to(tl.float32)
    values *= inverse_rms(tl.sum(rounded_squares(values)), HIDDEN, eps) * weights
    tl.store(out + row * HIDDEN + columns, values.to(tl.bfloat16), inside)
