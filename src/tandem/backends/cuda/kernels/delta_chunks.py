"""The gated delta rule for long runs, a chunk of tokens at a time, on the tensor cores.

With S the state before a chunk, and D[i, j] the decay from token j to token i, the changes that the
chunk's tokens make solve a triangular system:

    change[i] = beta[i] (v[i] - D[i, start] S k[i] - sum(j < i) D[i, j] (k[i] . k[j]) change[j])
    answer[i] = D[i, start] S q[i] + sum(j <= i) D[i, j] (q[i] . k[j]) change[j]

Call v[i] - D[i, start] S k[i] the error. The system's inverse does not depend on S. So
`chunk_kernel` finds it for all chunks at once, and `scan_kernel` takes a run's chunks in turn, with
five matmuls for each. All that can wait is left to `answers_kernel`. Queries and keys stay as they
are in memory, and the factors that make them of unit length join the decays.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import start_next_kernel, wait_for_inputs
from tandem.backends.cuda.kernels.recurrence import (
    find_head,
    find_item,
    find_state,
    gated_norm,
    inverse_length,
    read_gates,
)

FACTORS = tl.constexpr(3)
"""For each token: of S k, of S q, and of S in the next state."""


@triton.jit
def _read_rows(starts, real, SIZE: tl.constexpr):
    dims = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :]
    return tl.load(starts[:, None] + dims, real[:, None] & (dims < SIZE), 0.0)


@triton.jit
def _inverse_lengths(rows):
    wide = rows.to(tl.float32)
    return inverse_length(tl.sum(wide * wide, 1))


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@triton.jit
def _invert(lower, i, j):
    """Of the identity plus a strictly lower triangle, from ever larger blocks on the diagonal.

    A series of powers would cancel huge terms where keys repeat. Here every block of the inverse
    stays near 1 or below, which also lets the matmuls use float16's longer mantissa.
    """
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, _log2(lower.shape[0])):
        between = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, between).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["section"])
def chunk_kernel(
    step, section, rule, triangles, factors, CHUNK: tl.constexpr, CHAINED: tl.constexpr
):
    """For one chunk and head: the factors, and the triangles from errors to answers and to what
    lasts of the changes."""
    head = tl.program_id(0)
    there, item = find_item(step, section, tl.program_id(1))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    if not there:
        return
    lanes = tl.arange(0, CHUNK)
    tokens, real = tl.load(item).to(tl.int64) + lanes, lanes < tl.load(item + 1)
    query_at, key_at, _ = find_head(rule, tokens, head)
    queries, keys = _read_rows(query_at, real, rule.KEY_DIM), _read_rows(key_at, real, rule.KEY_DIM)
    query_scales, key_scales = (
        _inverse_lengths(queries) * rule.KEY_DIM**-0.5,
        _inverse_lengths(keys),
    )
    log_keep, beta = read_gates(rule, tokens, head, real)
    # Nothing outlasts such a decay, and a larger one would cost the differences their precision.
    so_far = tl.cumsum(tl.where(real, tl.maximum(log_keep, -40.0), 0.0))
    whole = tl.sum(tl.where(lanes == CHUNK - 1, so_far, 0.0))

    index = tl.program_id(1).to(tl.int64) * rule.HEADS + head
    factors += index * FACTORS * CHUNK + lanes
    tl.store(factors, tl.exp(so_far) * key_scales)
    tl.store(factors + CHUNK, tl.exp(so_far) * query_scales)
    tl.store(factors + 2 * CHUNK, tl.exp(whole))

    i, j = lanes[:, None], lanes[None, :]
    triangles += index * 2 * CHUNK * CHUNK + i * CHUNK + j
    decays = tl.where(i >= j, tl.exp(so_far[:, None] - so_far[None, :]), 0.0) * key_scales[None, :]
    inverse = _invert(tl.dot(keys, keys.T) * decays * (key_scales * beta)[:, None], i, j)
    lasting = tl.exp(whole - so_far) * key_scales
    tl.store(triangles, (inverse * beta[None, :] * lasting[:, None]).to(tl.bfloat16))
    # Where keys repeat their changes nearly cancel, so answers are not summed from rounded ones.
    matches = tl.dot(queries, keys.T) * decays * query_scales[:, None]
    answers = tl.dot(matches.to(tl.float16), inverse.to(tl.float16)) * beta[None, :]
    tl.store(triangles + CHUNK * CHUNK, answers.to(tl.bfloat16))


@triton.jit(do_not_specialize=["section"])
def scan_kernel(
    step,
    section,
    states,
    rule,
    triangles,
    factors,
    CHUNK: tl.constexpr,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """For one run, and so many lines of a head's state. Tokens lie along the columns, so that each
    product's left side is the result of the one before, and stays in the registers."""
    KEY_DIM: tl.constexpr = rule.KEY_DIM
    VALUE_DIM: tl.constexpr = rule.VALUE_DIM
    head = tl.program_id(1)
    there, item = find_item(step, section, tl.program_id(2))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    if not there:
        return
    first, count, first_chunk = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 5)
    source, target = find_state(states, item, head)
    lanes, dims = tl.arange(0, CHUNK), tl.program_id(0) * LINES + tl.arange(0, LINES)
    inside = dims < VALUE_DIM
    state = _read_rows(source + dims * KEY_DIM, inside & (tl.load(item + 3) > 0), KEY_DIM)

    for chunk in tl.range(tl.cdiv(count, CHUNK), num_stages=STAGES):
        tokens, real = first + chunk * CHUNK + lanes, chunk * CHUNK + lanes < count
        query_at, key_at, value_at = find_head(rule, tokens, head)
        index = (first_chunk + chunk).to(tl.int64) * rule.HEADS + head
        own, wanted = factors + index * FACTORS * CHUNK, real[:, None] & inside[None, :]
        triangle = triangles + index * 2 * CHUNK * CHUNK + lanes[:, None] * CHUNK + lanes[None, :]

        keys, rounded = _read_rows(key_at, real, KEY_DIM), state.to(tl.bfloat16)
        recalled = tl.dot(rounded, keys.T) * tl.load(own + lanes)[None, :]
        values = tl.load(value_at[:, None] + dims[None, :], wanted, 0.0)
        errors = (values.T.to(tl.float32) - recalled).to(tl.bfloat16)
        answers = tl.dot(rounded, _read_rows(query_at, real, KEY_DIM).T)
        answers *= tl.load(own + CHUNK + lanes)[None, :]
        lasting = tl.dot(errors, tl.load(triangle).T).to(tl.bfloat16)
        answers = tl.dot(errors, tl.load(triangle + CHUNK * CHUNK).T, answers)
        state = tl.dot(lasting, keys, state * tl.load(own + 2 * CHUNK))
        places = ((tokens * rule.HEADS + head) * VALUE_DIM)[:, None] + dims[None, :]
        tl.store(rule.out + places, answers.to(tl.bfloat16).T, wanted)

    keys_at = tl.arange(0, state.shape[1])[None, :]
    tl.store(
        target + dims[:, None] * KEY_DIM + keys_at, state, inside[:, None] & (keys_at < KEY_DIM)
    )


@triton.jit(do_not_specialize=["section"])
def answers_kernel(step, section, rule, CHUNK: tl.constexpr, CHAINED: tl.constexpr):
    """For one chunk and head: the gated norm, in place."""
    there, item = find_item(step, section, tl.program_id(1))
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    if not there:
        return
    lanes = tl.arange(0, CHUNK)
    tokens, real = tl.load(item).to(tl.int64) + lanes, lanes < tl.load(item + 1)
    starts = (tokens * rule.HEADS + tl.program_id(0)) * rule.VALUE_DIM
    rows = _read_rows(rule.out + starts, real, rule.VALUE_DIM).to(tl.float32)
    gate = _read_rows(rule.gate + starts, real, rule.VALUE_DIM)
    dims = tl.arange(0, rows.shape[1])[None, :]
    norm = tl.load(rule.norm + dims, dims < rule.VALUE_DIM, 0.0)
    result = gated_norm(rule, rows, tl.sum(rows * rows, 1)[:, None], norm, gate)
    tl.store(rule.out + starts[:, None] + dims, result, real[:, None] & (dims < rule.VALUE_DIM))
