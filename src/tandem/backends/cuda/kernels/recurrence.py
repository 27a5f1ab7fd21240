"""Short convolutions, and the gated delta rule token by token: the same bits in any chunks.

An item is a request's run (see `layout.py`). One block reads a piece of state and later writes it,
so the source and the target may be the same pages. The state was written before the step began, so
a block may read it before it waits. Both kernels start the next at once, which then fetches its
own state or weights meanwhile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.common import (
    activate,
    prefetch,
    start_next_kernel,
    wait_for_inputs,
)
from tandem.backends.cuda.layout import ITEM_FIELDS

SLICE = tl.constexpr(32)
"""A head's state is held in slices of so many keys. Summed along its whole width at once, it would
take seven times the shuffles."""


class States(NamedTuple):
    """Where one layer's pieces of state lie."""

    rows: Any
    row_stride: Any
    pool: Any
    places: Any
    SOURCE: Any
    TARGET: Any
    PAGE_FLOATS: Any


class Rule(NamedTuple):
    """A `nodes.DeltaRule`."""

    qkv: Any
    gate: Any
    a: Any
    b: Any
    out: Any
    decay: Any
    a_bias: Any
    norm: Any
    eps: Any
    KEY_HEADS: Any
    HEADS: Any
    KEY_DIM: Any
    VALUE_DIM: Any
    TILED: Any


@triton.jit
def find_item(step, section, index):
    """Whether there are that many, and where it is."""
    return index < tl.load(step + section), step + tl.load(step + section + 1) + index * ITEM_FIELDS


@triton.jit
def find_state(states, item, piece):
    """Where the run reads it, and where it writes it."""
    entry, offset = tl.load(states.places + 2 * piece), tl.load(states.places + 2 * piece + 1)
    entries = states.rows + tl.load(item + 2).to(tl.int64) * states.row_stride + entry
    source = tl.load(entries + states.SOURCE).to(tl.int64) * states.PAGE_FLOATS + offset
    target = tl.load(entries + states.TARGET).to(tl.int64) * states.PAGE_FLOATS + offset
    return states.pool + tl.multiple_of(source, 16), states.pool + tl.multiple_of(target, 16)


@triton.jit
def _read_lines(matrix, first, end, inside, LINES: tl.constexpr, WIDTH: tl.constexpr):
    """With zeros for those that are not from 0 to `end`."""
    lines = ()
    for index in tl.static_range(LINES):
        there = inside & (first + index >= 0) & (first + index < end)
        lines += (tl.load(matrix + (first + index) * WIDTH, there, 0.0),)
    return lines


@triton.jit(do_not_specialize=["section"])
def convolution_kernel(
    step,
    section,
    states,
    x,
    weights,
    bias,
    out,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """`weights` is [taps, width]. Only a run's first tokens meet the old state, so their block also
    writes the new one."""
    start_next_kernel(CHAINED)
    there, item = find_item(step, section, tl.program_id(0))
    if not there:
        wait_for_inputs(CHAINED)
        return
    REACH: tl.constexpr = TAPS - 1
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, count, inside = tl.load(item).to(tl.int64) * WIDTH, tl.load(item + 1), columns < WIDTH
    kept, skipped = tl.load(item + 4), tl.load(item + 5)
    source, target = find_state(states, item, 0)
    remembered = tl.where((skipped == 0) & (tl.load(item + 3) > 0), REACH, 0)
    old = _read_lines(source + columns, 0, remembered, inside, REACH, WIDTH)
    old_kept = _read_lines(source + columns, kept, remembered, inside, REACH, WIDTH)
    taps = _read_lines(weights + columns, 0, TAPS, inside, TAPS, WIDTH)
    start = 0.0 if bias is None else tl.load(bias + columns, inside)
    wait_for_inputs(CHAINED)

    x, out = x + first + columns, out + first + columns
    new = _read_lines(x, skipped - REACH, count, inside, REACH + TOKENS, WIDTH)
    new_kept = _read_lines(x, kept - REACH, tl.where(skipped == 0, count, 0), inside, REACH, WIDTH)
    tl.debug_barrier()
    for token in tl.static_range(TOKENS):
        if skipped + token < count:
            total = start
            for tap in tl.static_range(TAPS):
                seen = new[token + tap].to(tl.float32)
                if token + tap < REACH:
                    seen += old[token + tap]
                total = tl.fma(seen, taps[tap], total)
            result = activate(total, ACTIVATION).to(tl.bfloat16)
            tl.store(out + (skipped + token) * WIDTH, result, inside)
    for line in tl.static_range(REACH):
        last = new_kept[line].to(tl.float32) + old_kept[line]
        tl.store(target + line * WIDTH + columns, last, inside & (skipped == 0))


@triton.jit
def find_head(rule, token, head):
    """The token's query, key and value for a value head."""
    KEYS: tl.constexpr = rule.KEY_HEADS * rule.KEY_DIM
    paired = head % rule.KEY_HEADS if rule.TILED else head // (rule.HEADS // rule.KEY_HEADS)
    row = rule.qkv + token * (2 * KEYS + rule.HEADS * rule.VALUE_DIM)
    query = row + paired * rule.KEY_DIM
    return query, query + KEYS, row + 2 * KEYS + head * rule.VALUE_DIM


@triton.jit
def read_gates(rule, token, head, real):
    """The logarithm of the state's share that is kept, and the share of a change that is made."""
    a = tl.load(rule.a + token * rule.HEADS + head, real, 0.0).to(tl.float32)
    b = tl.load(rule.b + token * rule.HEADS + head, real, 0.0).to(tl.float32)
    a += tl.load(rule.a_bias + head)
    # Adding 1 would round away what a slow decay consists of.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 2e-3, small - small * small / 2, tl.log(1 + small)
    )
    return tl.load(rule.decay + head) * softplus, tl.sigmoid(b)


@triton.jit
def inverse_length(squares):
    return tl.rsqrt(squares + 1e-6)


@triton.jit
def gated_norm(rule, values, squares, norm, gate):
    normed = values * tl.rsqrt(squares / rule.VALUE_DIM + rule.eps) * norm
    return (normed * activate(gate.to(tl.float32), "silu")).to(tl.bfloat16)


@triton.jit
def _read_slices(start, inside, SIZE: tl.constexpr):
    lanes, slices = tl.arange(0, SLICE)[None, :], ()
    for first in tl.static_range(0, SIZE, SLICE):
        slices += (tl.load(start + first + lanes, inside & (first + lanes < SIZE), 0.0),)
    return slices


@triton.jit
def _dot_slices(a, b, zeros=None):
    total = a[0].to(tl.float32) * b[0].to(tl.float32)
    for index in tl.static_range(1, len(a)):
        total = tl.fma(a[index].to(tl.float32), b[index].to(tl.float32), total)
    return tl.sum(total if zeros is None else total + zeros, 1)[:, None]


@triton.jit(do_not_specialize=["section"])
def delta_kernel(step, section, states, rule, AHEAD: tl.constexpr, CHAINED: tl.constexpr):
    """A block holds one head's state in its registers, and takes the run's tokens in turn.

    It also sends for the state of the run so many `AHEAD`, or memory would idle while it computes.
    """
    KEY_DIM: tl.constexpr = rule.KEY_DIM
    VALUE_DIM: tl.constexpr = rule.VALUE_DIM
    start_next_kernel(CHAINED)
    there, item = find_item(step, section, tl.program_id(1))
    if not there:
        wait_for_inputs(CHAINED)
        return
    head, first, count = tl.program_id(0), tl.load(item).to(tl.int64), tl.load(item + 1)
    resumes, kept = tl.load(item + 3) > 0, tl.load(item + 4)
    source, target = find_state(states, item, head)
    dims, lanes = tl.arange(0, triton.next_power_of_2(VALUE_DIM))[:, None], tl.arange(0, SLICE)
    inside = dims < VALUE_DIM
    state = _read_slices(source + dims * KEY_DIM, inside & resumes, KEY_DIM)
    norm = tl.load(rule.norm + dims, inside, 0.0)
    if CHAINED and AHEAD:
        follows, later = find_item(step, section, tl.program_id(1) + AHEAD)
        if follows:
            prefetch(find_state(states, later, head)[0], VALUE_DIM * KEY_DIM // 4 * 4)
    wait_for_inputs(CHAINED)
    tl.debug_barrier()

    for index in range(count):
        token = first + index
        query_at, key_at, value_at = find_head(rule, token, head)
        places = (token * rule.HEADS + head) * VALUE_DIM + dims
        query, key = _read_slices(query_at, True, KEY_DIM), _read_slices(key_at, True, KEY_DIM)
        value, gate = (
            tl.load(value_at + dims, inside, 0.0),
            tl.load(rule.gate + places, inside, 0.0),
        )
        log_keep, beta = read_gates(rule, token, head, True)
        # The zeros keep the sum in the state's layout, which saves four barriers.
        keep, to_unit = tl.exp(log_keep), inverse_length(_dot_slices(key, key, state[0] * 0.0))

        change = (value.to(tl.float32) - _dot_slices(state, key) * (keep * to_unit)) * (
            beta * to_unit
        )
        before, state = state, ()
        for part in tl.static_range(len(before)):
            state += (tl.fma(change, key[part].to(tl.float32), before[part] * keep),)
        if index == kept - 1:
            for part in tl.static_range(len(state)):
                keys = part * SLICE + lanes[None, :]
                tl.store(target + dims * KEY_DIM + keys, state[part], inside & (keys < KEY_DIM))
        answer = _dot_slices(state, query) * (
            inverse_length(_dot_slices(query, query)) * KEY_DIM**-0.5
        )
        squares = tl.sum(answer * answer, 0)[None, :]
        tl.store(rule.out + places, gated_norm(rule, answer, squares, norm, gate), inside)
