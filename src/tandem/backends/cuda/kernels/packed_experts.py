"""Quantized experts for a token or two, with no tensor cores. See `experts.py` and `packed.py`.

A tile of one row has so few warps that unpacking it takes longer than reading it. Here the inputs
are split among the threads, so the bits are not those of the grouped kernels.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels import routing
from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.epilogues import finish_linear, glu, read_linear, store_tile
from tandem.backends.cuda.kernels.experts import NO_ROW
from tandem.backends.cuda.kernels.packed import finish_row, start_row


@triton.jit
def _of_rank(values, rank):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == rank, values, 0))


@triton.jit
def gated_row_kernel(
    x,
    weights,
    linear,
    out,
    gating,
    router,
    RULE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PACKED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A block takes `N` outputs of one pair."""
    first_n, pair = tl.program_id(0) * N, tl.program_id(1)
    token = pair // RULE[1]
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)  # Not sooner: the next one reads the router without waiting.
    expert = _of_rank(routing.choose(router, token, RULE)[0], pair % RULE[1])
    if expert < 0:
        return
    lines = first_n, OUTPUTS, (expert * OUTPUTS,)
    ring = start_row(weights, lines, N, K // 32, STAGES, PACKED)
    n = expert * OUTPUTS + first_n + tl.arange(0, N)
    loaded = read_linear((token + tl.arange(0, 1), n, NO_ROW, (expert + 1) * OUTPUTS), linear)
    total = finish_row(x + token * PACKED.inputs, weights, lines, ring, (), N, K // 32, PACKED)
    values = glu(finish_linear(total, linear, loaded), *gating)
    store_tile(
        values, pair + tl.arange(0, 1), first_n // 2, NO_ROW, OUTPUTS // 2, out, OUTPUTS // 2
    )


@triton.jit
def down_row_kernel(
    x,
    weights,
    biases,
    router,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    RULE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PACKED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A block takes `N` outputs of one token, whose experts are one wide matrix."""
    TOP_K: tl.constexpr = RULE[1]
    first_n, token = tl.program_id(0) * N, tl.program_id(1)
    n = first_n + tl.arange(0, N)
    experts, by_rank = routing.choose(router, token, RULE)
    starts, shares, bias = (), (), tl.zeros((1, N), tl.float32)
    for rank in tl.static_range(TOP_K):
        starts += (tl.maximum(_of_rank(experts, rank), 0) * OUTPUTS,)
        shares += (_of_rank(by_rank, rank),)
    lines = first_n, OUTPUTS, starts
    ring = start_row(weights, lines, N, K // 32, STAGES, PACKED)
    if biases is not None:
        for rank in tl.static_range(TOP_K):
            bias += shares[rank] * tl.load(biases + starts[rank] + n[None, :], n[None, :] < OUTPUTS)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    place = token + tl.arange(0, 1), n, NO_ROW, OUTPUTS
    real, operands = routing.is_real(router, token), (0, READ(place, epilogue))
    x += token * TOP_K * PACKED.inputs
    total = bias + finish_row(x, weights, lines, ring, shares, N, K // 32, PACKED)
    FINISH(tl.where(real, total, 0.0), first_n, place, linear, operands, epilogue)
