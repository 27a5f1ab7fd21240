"""A layer whose experts are partly on the host: asking the host, and the GPU's own part.

After `route_kernel`, `ask_kernel` leaves some missing experts to the host, `pull_kernel` copies the
rest, and `panels_kernel` multiplies all that the GPU then has. After `await_kernel`,
`combine_kernel` adds the host's sums. `csrc/runner.h` describes the mailbox. The kernels' `mailbox`
is its memory, its stride, and the columns of inputs, routes and results.

An expert's place is where it starts in the GPU's memory, in units of `UNIT` bytes, or `ON_HOST`.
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
ON_HOST = tl.constexpr(-1)
PULLERS, _RUN = tl.constexpr(64), tl.constexpr(8192)
"""Blocks that pull, and the bytes that each asks for at once."""


@triton.jit(do_not_specialize=["layer", "room"])
def ask_kernel(
    x,
    norm,
    mailbox,
    layer,
    places,
    step_places,
    paces,
    link,
    pulls,
    room,
    picks,
    router,
    groups,
    pair_weights,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    BYTES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """One block per token. Each makes the same choice of the missing experts that the GPU pulls.

    `link` is the seconds that pulling an expert takes, and the least and most share to pull.
    `pulls` gets their number, then their ids. They will lie in a row, from the place `room`.
    """
    token, ids = tl.program_id(0), tl.arange(0, triton.next_power_of_2(RULE[0]))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    exists, pace = ids < RULE[0], tl.load(paces + tl.num_programs(0) - 1)
    share = tl.clamp(pace / (pace + tl.load(link)), tl.load(link + 1), tl.load(link + 2))
    sizes = tl.load(groups[0] + ids * routing.COUNT_STRIDE, exists, 0)
    place = tl.load(places + ids, exists, 0)
    missing = (sizes > 0) & (place == ON_HOST)
    nth, absent = tl.cumsum(missing.to(tl.int32)), tl.sum(missing.to(tl.int32))
    # Both sides should end together. The cores keep one at least, or their pace would go stale.
    count = tl.minimum(((absent + 0.5) * share).to(tl.int32), absent - 1)
    pulled, left = missing & (nth <= count), missing & (nth > count)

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
        place = tl.where(pulled, room + (nth - 1) * (BYTES // UNIT), place)
        tl.store(step_places + ids, place, exists)
        tl.store(pulls, count)
        tl.store(pulls + nth, ids, pulled)
        tl.store(picks + ids, tl.load(picks + ids, sizes > 0) + sizes, sizes > 0)
        tl.store(picks + RULE[0] + ids, tl.load(picks + RULE[0] + ids, left) + sizes, left)


@triton.jit
def _pull(pull, block, blocks):
    """Whole lines in order, which the link brings far faster than a matmul's scattered reads.

    `pull` is the host's experts, the room, `pulls`, an expert's bytes and which of them to copy.
    """
    host, room, pulls = pull[0], pull[1], pull[2]
    BYTES: tl.constexpr = pull[3]
    RUNS: tl.constexpr = (pull[5] - pull[4] + _RUN - 1) // _RUN
    for run in range(block, tl.load(pulls) * RUNS, blocks):
        nth = tl.cast(run, tl.int32) // RUNS
        at = pull[4] + (run - nth * RUNS) * _RUN + tl.arange(0, _RUN)
        values = tl.load(host + tl.load(pulls + 1 + nth).to(tl.int64) * BYTES + at, at < pull[5])
        tl.store(room + nth.to(tl.int64) * BYTES + at, values, at < pull[5])


@triton.jit
def pull_kernel(pull, CHAINED: tl.constexpr):
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    _pull(pull, tl.program_id(0), tl.num_programs(0))


@triton.jit
def panels_kernel(
    x,
    slots,
    places,
    linear,
    out,
    groups,
    gating,
    pull,
    RULE: tl.constexpr,
    P: tl.constexpr,
    GATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """As `experts_kernel` with groups. A block takes `N` outputs of `P`, and of any `GATE`.

    With a `pull`, the grid's first plane keeps the link busy meanwhile, for the next matmul.
    """
    tile, first_n = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * N
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    if pull is not None:
        tile -= tl.num_programs(0)
        if tile < 0:
            block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
            if block < PULLERS:
                _pull(pull, block, tl.minimum(tl.num_programs(0) * tl.num_programs(1), PULLERS))
            return
    expert, pairs, first_row = tile_of_groups(groups, tile, RULE[0], M)
    place = tl.load(places + expert, expert >= 0, ON_HOST)
    if place == ON_HOST:
        return
    weights = slots + place.to(tl.int64) * UNIT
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
