"""A layer whose experts are partly on the host: asking the host, and the GPU's own part.

After `route_kernel`, `ask_kernel` leaves some experts to the host, `panels_kernel` multiplies the
others, and `combine_kernel` waits for the host's sums. `csrc/runner.h` describes the mailbox. The
kernels' `mailbox` is its memory, its stride, and the columns of inputs, routes and results.

An expert's place is where it starts in the GPU's memory, in units of `UNIT` bytes, or a mark.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels import routing
from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.epilogues import finish_linear, glu, read_linear, store_tile
from tandem.backends.cuda.kernels.experts import NO_ROW, gather, tile_of_groups
from tandem.backends.cuda.kernels.mailbox import raise_flag
from tandem.backends.cuda.kernels.norm import inverse_rms
from tandem.backends.cuda.kernels.panels import panel_tile

UNIT = tl.constexpr(128)
ON_HOST, PULLED = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit(do_not_specialize=["layer"])
def ask_kernel(
    x,
    norm,
    mailbox,
    layer,
    places,
    step_places,
    pulled_share,
    picks,
    router,
    groups,
    pair_weights,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """One block per token. Each makes the same choice of the missing experts that the GPU pulls."""
    token, ids = tl.program_id(0), tl.arange(0, triton.next_power_of_2(RULE[0]))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    exists, share = ids < RULE[0], tl.load(pulled_share)
    sizes = tl.load(groups[0] + ids * routing.COUNT_STRIDE, exists, 0)
    place = tl.load(places + ids, exists, 0)
    missing = (sizes > 0) & (place == ON_HOST)
    nth = tl.cumsum(missing.to(tl.int32)).to(tl.float32)
    pulled = missing & ((nth * share).to(tl.int32) > ((nth - 1) * share).to(tl.int32))
    left = missing & ~pulled

    experts, weights = routing.choose(router, token, RULE)
    own = (experts[:, None] == ids[None, :]) & left[None, :]
    row, columns = (
        mailbox[0] + token.to(tl.int64) * mailbox[1],
        tl.arange(0, triton.next_power_of_2(WIDTH)),
    )
    values = tl.load(x + token.to(tl.int64) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    if norm[0] is not None:
        values *= inverse_rms(tl.load(norm[0] + token), WIDTH, norm[1])
    tl.store(row + mailbox[2] + columns, values, columns < WIDTH)
    tl.store(row + mailbox[3] + ids, tl.sum(tl.where(own, weights[:, None], 0.0), 0), exists)
    raise_flag(row, layer)

    pairs = token * RULE[1] + tl.arange(0, experts.shape[0])
    tl.store(pair_weights + pairs, 0.0, tl.sum(own.to(tl.int32), 1) > 0)
    if token == 0:
        tl.store(step_places + ids, tl.where(pulled, PULLED, place), exists)
        tl.store(picks + ids, tl.load(picks + ids, sizes > 0) + sizes, sizes > 0)
        tl.store(picks + RULE[0] + ids, tl.load(picks + RULE[0] + ids, left) + sizes, left)


@triton.jit
def panels_kernel(
    x,
    slots,
    host,
    places,
    linear,
    out,
    groups,
    gating,
    RULE: tl.constexpr,
    BYTES: tl.constexpr,
    P: tl.constexpr,
    GATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """As `experts_kernel` with groups. A block takes `N` outputs of `P`, and of any `GATE`."""
    tile, first_n = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * N
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    expert, pairs, first_row = tile_of_groups(groups, tile, RULE[0], M)
    place = tl.load(places + expert, expert >= 0, ON_HOST)
    if place == ON_HOST:
        return
    weights = tl.where(
        place == PULLED, host + expert.to(tl.int64) * BYTES, slots + place.to(tl.int64) * UNIT
    )
    rows = tl.where(pairs < NO_ROW, first_row + tl.arange(0, M), NO_ROW)
    sources = rows if GATE is None else tl.where(pairs < NO_ROW, pairs // RULE[1], NO_ROW)

    total, gates = tl.zeros((M, N), tl.float32), tl.zeros((M, N), tl.float32)
    for first_k in range(0, P.inputs, K):
        inputs = gather(x, sources, first_k, P.inputs, K)
        total = tl.dot(inputs, panel_tile(weights, first_n, first_k, N, K, P), total)
        if GATE is not None:
            gates = tl.dot(inputs, panel_tile(weights, first_n, first_k, N, K, GATE), gates)

    PARTS: tl.constexpr = 1 if GATE is None else 2  # The biases of gate and up alternate.
    lines = (expert * P.outputs + first_n) * PARTS + tl.arange(0, N * PARTS)
    loaded = read_linear((sources, lines, NO_ROW, (expert + 1) * P.outputs * PARTS), linear)
    if GATE is None:
        values, rows = finish_linear(total, linear, loaded), pairs
    else:
        both = tl.reshape(tl.join(gates, total), (M, 2 * N))
        values = glu(finish_linear(both, linear, loaded), *gating)
    store_tile(values, rows, first_n, NO_ROW, P.outputs, out, P.outputs)
