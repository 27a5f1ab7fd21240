"""The experts' two matmuls, over weights [experts * outputs, inputs], and the sum of their results.

Many tokens are grouped by expert (see `routing.py`), and a block multiplies some of one group's
rows. Then `combine_kernel` adds up each token's results. For a token or two, launches cost more
than an expert that is read twice: each block routes its own token, and `down_and_combine_kernel`
does the second matmul and the sum at once.

Both ways give the same bits: inputs are summed in order, and a token's experts from its likeliest.
The sum then gets a matmul's epilogue, usually the residual add with the next norm.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels import routing
from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.epilogues import finish_linear, glu, read_linear, store_tile
from tandem.backends.cuda.kernels.mailbox import read_result
from tandem.backends.cuda.kernels.matmul import load_tile, multiply_add, zero_sums
from tandem.backends.cuda.kernels.unpacking import unpack_tile

NO_ROW = tl.constexpr(2**30)
"""In a list of rows, and so also the bound of those that exist."""


@triton.jit
def tile_of_groups(groups, tile, EXPERTS: tl.constexpr, M: tl.constexpr):
    """Its expert or -1, its pairs, and its first row when the groups are laid end to end."""
    counts, members, stride = groups
    ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + ids * routing.COUNT_STRIDE, ids < EXPERTS, 0)
    tiles = (sizes + M - 1) // M
    before = tl.cumsum(tiles) <= tile
    expert, skipped = tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * M
    places = skipped + tl.arange(0, M)
    inside = places < tl.sum(tl.where(ids == expert, sizes, 0))
    pairs = tl.load(members + expert * stride + places, inside, NO_ROW)
    first_row = tl.sum(tl.where(before, sizes, 0)) + skipped
    return tl.where(expert < EXPERTS, expert, -1), pairs, first_row


@triton.jit
def _tile_of_one_pair(router, pair, RULE: tl.constexpr, M: tl.constexpr):
    experts, _ = routing.choose(router, pair // RULE[1], RULE)
    expert = tl.sum(tl.where(tl.arange(0, experts.shape[0]) == pair % RULE[1], experts, 0))
    return expert, tl.where(tl.arange(0, M) == 0, pair, NO_ROW), pair


@triton.jit
def gather(matrix, rows, first_k, INPUTS: tl.constexpr, K: tl.constexpr):
    k, inside = tl.arange(0, K)[None, :], (rows < NO_ROW)[:, None]
    if INPUTS % K:
        inside &= k < INPUTS - first_k
    return tl.load(matrix + rows.to(tl.int64)[:, None] * INPUTS + k + first_k, inside, 0.0)


@triton.jit
def experts_kernel(
    x,
    weights,
    linear,
    out,
    router,
    groups,
    gating,
    order,
    RULE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BULK: tl.constexpr,
    CHAINED: tl.constexpr,
    PACKED: tl.constexpr = None,
):
    """If `GATED`, from a row for each token to the groups' rows; else from those to the pairs'."""
    # Neighbouring row tiles run together, so that those of one expert find its weights in L2.
    tile, first_n = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * N
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)  # Not sooner: the next one may read the router without waiting.
    if groups is None:
        expert, pairs, first_row = _tile_of_one_pair(router, tile, RULE, M)
    else:
        expert, pairs, first_row = tile_of_groups(groups, tile, RULE[0], M)
    if expert < 0:
        return
    rows = tl.where(pairs < NO_ROW, first_row + tl.arange(0, M), NO_ROW)
    sources = tl.where(pairs < NO_ROW, pairs // RULE[1], NO_ROW) if GATED else rows
    first_line, end_line = expert * OUTPUTS + first_n, (expert + 1) * OUTPUTS
    loaded = read_linear((sources, first_line + tl.arange(0, N), NO_ROW, end_line), linear)

    total = zero_sums(M, N, TRANSPOSED)
    for first_k in range(0, INPUTS, K):
        if PACKED is None:
            w = load_tile(
                weights, first_line, first_k, end_line, INPUTS, N, K, INPUTS % K == 0, BULK
            )
        else:
            lines = first_line + tl.arange(0, N)
            w = unpack_tile(weights, lines, lines < end_line, first_k, K, PACKED)
        if order is None:
            inputs = gather(x, sources, first_k, INPUTS, K)
        else:
            k = first_k + tl.arange(0, K)[None, :]
            columns = tl.load(order + expert * INPUTS + k, k < INPUTS, 0)
            inside = (sources < NO_ROW)[:, None] & (k < INPUTS)
            inputs = tl.load(x + sources.to(tl.int64)[:, None] * INPUTS + columns, inside, 0.0)
        total = multiply_add(inputs, w, total, TRANSPOSED, PACKED)

    values = finish_linear(total.T if TRANSPOSED else total, linear, loaded)
    if GATED:
        values = glu(values, *gating)
        store_tile(values, rows, first_n // 2, NO_ROW, OUTPUTS // 2, out, OUTPUTS // 2)
    else:
        store_tile(values, pairs, first_n, NO_ROW, OUTPUTS, out, OUTPUTS)


@triton.jit
def combine_kernel(
    results,
    router,
    groups,
    pair_weights,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    RULE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    N: tl.constexpr,
    CHAINED: tl.constexpr,
    mailbox=None,
):
    """A block takes `N` outputs of one token. The first also empties the groups.

    With a `mailbox`, a pair that has no weight has no result either, for the host has it.
    """
    TOP_K: tl.constexpr = RULE[1]
    token, first_n = tl.program_id(0), tl.program_id(1) * N
    n = first_n + tl.arange(0, N)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    if token + first_n == 0:
        ids = tl.arange(0, triton.next_power_of_2(RULE[0]))
        tl.store(groups[0] + ids * routing.COUNT_STRIDE, 0, ids < RULE[0])
    place = token + tl.arange(0, 1), n, NO_ROW, OUTPUTS
    real, operands = routing.is_real(router, token), (0, READ(place, epilogue))
    terms = ()
    for rank in tl.static_range(TOP_K):
        pair = token.to(tl.int64) * TOP_K + rank
        result = tl.load(results + pair * OUTPUTS + n[None, :], n[None, :] < OUTPUTS)
        terms += ((result, tl.load(pair_weights + pair)),)
    if mailbox is not None:
        hosted = read_result(mailbox, token, n[None, :], n[None, :] < OUTPUTS)
    tl.debug_barrier()  # Or ptxas moves each load down to its use, and waits for each.
    total = tl.zeros((1, N), tl.float32)
    for rank in tl.static_range(TOP_K):
        term = terms[rank][0].to(tl.float32) * terms[rank][1]
        total += term if mailbox is None else tl.where(terms[rank][1] == 0, 0.0, term)
    if mailbox is not None:
        total += hosted
    FINISH(tl.where(real, total, 0.0), first_n, place, linear, operands, epilogue)


@triton.jit
def down_and_combine_kernel(
    x,
    weights,
    down,
    router,
    linear,
    epilogue,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    RULE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
    PACKED: tl.constexpr = None,
):
    """A block takes `N` outputs of each of a token's experts, times each of that token's rows.

    Only an expert's sums with its own row are kept: the tensor cores have time to spare.
    """
    TOP_K: tl.constexpr = RULE[1]
    RANKS: tl.constexpr = triton.next_power_of_2(TOP_K)
    token, first_n = tl.program_id(0), tl.program_id(1) * N
    experts, shares = routing.choose(router, token, RULE)
    ranks, lanes = tl.arange(0, experts.shape[0]), tl.arange(0, RANKS * N)
    own = (lanes // N)[:, None] == ranks[None, :]
    expert, n = tl.sum(tl.where(own, experts[None, :], 0), 1), first_n + lanes % N
    lines = tl.where((expert >= 0) & (n < OUTPUTS), expert * OUTPUTS + n, NO_ROW)
    rows = tl.where(experts >= 0, token * TOP_K + ranks, NO_ROW)
    if PACKED is not None:
        WORDS: tl.constexpr = PACKED.inputs // 32 * PACKED.low
        if CHAINED and WORDS % 4 == 0:
            _prefetch(weights[0] + tl.where(lines < NO_ROW, lines, 0).to(tl.int64) * WORDS, WORDS)
    elif CHAINED and INPUTS % K == 0:
        _prefetch(weights + tl.where(lines < NO_ROW, lines, 0).to(tl.int64) * INPUTS, K)
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    place = token + tl.arange(0, 1), first_n + tl.arange(0, N), NO_ROW, OUTPUTS
    loaded, operands = (
        read_linear((rows, lines, NO_ROW, NO_ROW), down),
        (0, READ(place, epilogue)),
    )

    sums = tl.zeros(own.shape, tl.float32)
    for first_k in range(0, INPUTS, K):
        if PACKED is None:
            w = gather(weights, lines, first_k, INPUTS, K)
        else:
            w = unpack_tile(weights, lines, lines < NO_ROW, first_k, K, PACKED)
        sums = multiply_add(gather(x, rows, first_k, INPUTS, K), w, sums, True, PACKED)

    results = finish_linear(sums.T, down, loaded).T.to(tl.bfloat16).to(tl.float32)
    results = tl.where(own & (experts >= 0)[None, :], results * shares[None, :], 0.0)
    results = tl.sum(tl.reshape(results, (RANKS, N, experts.shape[0])), 0)
    total = tl.zeros((N,), tl.float32)
    for rank in tl.static_range(TOP_K):
        total += tl.sum(tl.where(ranks[None, :] == rank, results, 0.0), 1)
    FINISH(total[None, :], first_n, place, linear, operands, epilogue)


@triton.jit
def _prefetch(starts, COUNT: tl.constexpr):
    """Into L2, so many values from each start. Needs Hopper."""
    size = tl.full(starts.shape, COUNT * starts.dtype.element_ty.itemsize, tl.int32)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [starts, size], tl.int32, False, 1)
