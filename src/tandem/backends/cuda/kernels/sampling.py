"""Sampling as `backends/sampling.py` defines it, from float32 logits [positions, stride].

Four kernels run for every step, and a block leaves at once those that it does not need. Nothing is
sorted: top-k and top-p become one cutoff value, found by bisection among the few logits that can
reach it, and the draw is an argmax that many blocks share.
"""

import triton
import triton.language as tl

from tandem.backends.cuda import layout
from tandem.backends.cuda.kernels.common import ordered, start_next_kernel, wait_for_inputs

BLOCK = tl.constexpr(4096)
NEVER, INFINITY = tl.constexpr(-float("inf")), tl.constexpr(float("inf"))
LOWEST_KEY = tl.constexpr(-(2**63))
NOT_FINITE_KEY = tl.constexpr(0x7FFFFFFF_7FFFFFFF)
"""Above every number's key, and with the id 0."""
IN_PROMPT = tl.constexpr(1 << 30)


@triton.jit
def _open_position(batch, CHAINED: tl.constexpr):
    """This block's logit position: whether it is real, its row, where in that, and its mask."""
    positions, step, rows, row_stride = batch
    entry = positions + tl.program_id(0) * layout.POSITION_FIELDS
    token = tl.load(entry)
    place = step + layout.HEADER + 2 * tl.maximum(token, 0)
    row = rows + tl.load(place, token >= 0, 0).to(tl.int64) * row_stride
    position, mask = tl.load(place + 1), tl.load(entry + 1)
    start_next_kernel(CHAINED)
    wait_for_inputs(CHAINED)
    return token >= 0, row, position, mask


@triton.jit
def _setting(row, FIELD: tl.constexpr):
    return tl.load(row + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _is_adjusted(row, mask):
    return (tl.load(row + layout.PENALISED) + tl.load(row + layout.BIASES) > 0) | (mask >= 0)


@triton.jit
def _final_logits(row, mask, logits, adjusted, stride):
    source = tl.where(_is_adjusted(row, mask), adjusted, logits)
    return tl.multiple_of(source + tl.program_id(0).to(tl.int64) * stride, 16)


@triton.jit
def _key(values, ids):
    """The largest key has the largest value and, among equals, the lowest id."""
    values = tl.where(values == values, values + 0.0, NEVER)
    return (ordered(values.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (0x7FFFFFFF - ids)


@triton.jit
def _unpack(key):
    value = ordered((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return value, 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def adjust_kernel(
    batch, row_tokens, logits, adjusted, stride, masks, mask_stride, vocab, CHAINED: tl.constexpr
):
    """Penalties, biases and the mask, into a copy. One block per logit position."""
    real, row, position, mask = _open_position(batch, CHAINED)
    if not (real & _is_adjusted(row, mask)):
        return
    logits += tl.program_id(0).to(tl.int64) * stride
    adjusted += tl.program_id(0).to(tl.int64) * stride
    lanes = tl.arange(0, BLOCK)

    # The copy first holds how often each token occurs.
    counts = adjusted.to(tl.pointer_type(tl.int32))
    penalised = tl.load(row + layout.PENALISED) > 0
    if penalised:
        for first in range(0, stride, BLOCK):
            tl.store(counts + first + lanes, 0, first + lanes < stride)
        tl.debug_barrier()
        oldest = tl.maximum(position + 1 - tl.load(row + layout.PENALTY_WINDOW), 0)
        for first in range(oldest, position + 1, BLOCK):
            at = first + lanes
            ids = tl.load(row + row_tokens + at, at <= position, 0)
            in_prompt = at < tl.load(row + layout.PROMPT_LEN)
            tl.atomic_or(counts + ids, IN_PROMPT, (at <= position) & in_prompt, sem="relaxed")
            tl.atomic_add(counts + ids, 1, (at <= position) & ~in_prompt, sem="relaxed")
        tl.debug_barrier()

    repetition = _setting(row, layout.REPETITION)
    presence, frequency = _setting(row, layout.PRESENCE), _setting(row, layout.FREQUENCY)
    for first in range(0, vocab, BLOCK):
        ids = first + lanes
        values = tl.load(logits + ids, ids < stride)
        seen = tl.load(counts + ids, (ids < stride) & penalised, 0, cache_modifier=".cg")
        repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = tl.where(seen > 0, repeated, values)
        drawn = seen & (IN_PROMPT - 1)
        values -= tl.where(drawn > 0, frequency * drawn + presence, 0.0)
        words = tl.load(masks + mask * mask_stride + ids // 32, (ids < vocab) & (mask >= 0), -1)
        # A mask must not hide from `draw_kernel` what is not finite.
        values = tl.where(((words >> (ids % 32)) & 1 == 0) & (values < INFINITY), NEVER, values)
        tl.store(adjusted + ids, values, ids < stride)
    tl.debug_barrier()

    biased = lanes < tl.load(row + layout.BIASES)
    ids = tl.load(row + layout.ROW_BIASES + 2 * lanes, biased, 0)
    biases = tl.load(row + layout.ROW_BIASES + 2 * lanes + 1, biased).to(tl.float32, bitcast=True)
    tl.store(adjusted + ids, tl.load(adjusted + ids, biased, cache_modifier=".cg") + biases, biased)


@triton.jit
def _weight_from(values, count, cutoff, largest, coldness):
    """Of the values at or above `cutoff`: their mass, or at a `coldness` of 0 their number."""
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(values + at, at < count, NEVER)
        kept = (block >= cutoff) & (block > NEVER)
        totals += tl.where(kept, tl.exp((block - largest) * coldness), 0.0)
    return tl.sum(totals)


@triton.jit
def _highest_cutoff(values, count, needed, largest, coldness):
    """The highest cutoff that keeps a weight of `needed`, found bit by bit."""
    best, found = tl.full([], NEVER, tl.float32), tl.zeros([], tl.uint32)
    for bit in range(32):
        trial = found | (tl.full([], 2**31, tl.uint32) >> tl.cast(bit, tl.uint32))
        cutoff = ordered((trial ^ 2**31).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        enough = _weight_from(values, count, cutoff, largest, coldness) >= needed
        best, found = tl.where(enough, cutoff, best), tl.where(enough, trial, found)
    return best


@triton.jit
def cutoff_kernel(
    batch, logits, adjusted, stride, scratch, room, cutoffs, vocab, CHAINED: tl.constexpr
):
    """The lowest logit that top-k, top-p and min-p keep. One block per logit position.

    Where more can reach it than `scratch` has `room` for, they are searched where they lie.
    """
    real, row, _, mask = _open_position(batch, CHAINED)
    temperature, top_k = _setting(row, layout.TEMPERATURE), tl.load(row + layout.TOP_K)
    top_p, min_p = _setting(row, layout.TOP_P), _setting(row, layout.MIN_P)
    cutoff = tl.full([], NEVER, tl.float32)
    if real & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        logits = _final_logits(row, mask, logits, adjusted, stride)
        scratch += tl.program_id(0).to(tl.int64) * room
        lanes, coldness = tl.arange(0, BLOCK), 1 / temperature
        lane_peaks = tl.full([BLOCK], NEVER, tl.float32)
        for first in range(0, vocab, BLOCK):
            block = tl.load(logits + first + lanes, first + lanes < vocab, NEVER)
            lane_peaks = tl.maximum(lane_peaks, block)
        largest = tl.max(lane_peaks)

        # A floor that the cutoff cannot be under: the k-th highest of the lanes' peaks, or the
        # level below which the whole vocabulary could not add up to what top-p drops.
        mass = 0.0
        if top_k > 0:
            tl.store(scratch + lanes, lane_peaks, lanes < vocab)
            tl.debug_barrier()
            cutoff = _highest_cutoff(scratch, tl.minimum(vocab, BLOCK), top_k, largest, 0.0)
            tl.debug_barrier()
        elif top_p < 1:
            mass = _weight_from(logits, vocab, NEVER, largest, coldness)
            cutoff = largest + temperature * tl.log(mass * (1 - top_p) / (2 * vocab))

        if (top_k > 0) | (top_p < 1):
            count = 0
            for first in range(0, vocab, BLOCK):
                block = tl.load(logits + first + lanes, first + lanes < vocab, NEVER)
                kept = (block >= cutoff) & (block > NEVER)
                places = count + tl.cumsum(kept.to(tl.int32)) - 1
                tl.store(scratch + places, block, kept & (places < room))
                count += tl.sum(kept.to(tl.int32))
            tl.debug_barrier()
            values = tl.multiple_of(tl.where(count > room, logits, scratch), 16)
            count = tl.where(count > room, vocab, count)
            if top_k > 0:
                cutoff = _highest_cutoff(values, count, top_k, largest, 0.0)
                mass = _weight_from(values, count, cutoff, largest, coldness)
            if top_p < 1:
                needed = tl.maximum(top_p * mass, 0.5)  # The likeliest token weighs 1.
                found = _highest_cutoff(values, count, needed, largest, coldness)
                cutoff = tl.maximum(cutoff, found)
        cutoff = tl.minimum(tl.maximum(cutoff, largest + temperature * tl.log(min_p)), largest)
    tl.store(cutoffs + tl.program_id(0), cutoff)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def draw_kernel(batch, logits, adjusted, stride, cutoffs, leaders, vocab, CHAINED: tl.constexpr):
    """The best key in each block of each position's vocabulary."""
    real, row, position, mask = _open_position(batch, CHAINED)
    if not real:
        return
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_final_logits(row, mask, logits, adjusted, stride) + ids, ids < stride)
    sound = (values < INFINITY) | (ids >= vocab)
    cutoff = tl.load(cutoffs + tl.program_id(0))
    values = tl.where((ids < vocab) & (values >= cutoff), values, NEVER)
    temperature = _setting(row, layout.TEMPERATURE)
    if temperature > 0:
        place = _mix((position + 1).to(tl.uint32))
        inner = _mix(tl.load(row + layout.KEY_0).to(tl.uint32) ^ place)
        outer = _mix(tl.load(row + layout.KEY_1).to(tl.uint32) ^ place)
        bits = _mix(_mix(ids.to(tl.uint32) + inner) ^ outer)
        noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
        # The order of logit / temperature + noise, scaled so that neither term can overflow.
        values = values * (1 / tl.maximum(temperature, 1.0)) + noise * tl.minimum(temperature, 1.0)
    leader = leaders + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(leader, tl.max(tl.where(sound, _key(values, ids), NOT_FINITE_KEY)))


@triton.jit
def choose_kernel(
    batch, row_tokens, leaders, out, replaced, BLOCKS: tl.constexpr, CHAINED: tl.constexpr
):
    """Writes each winner to its row, where the next step finds it, and for the host."""
    real, row, position, _ = _open_position(batch, CHAINED)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    tl.store(replaced + tl.program_id(0), tl.load(row + row_tokens + position + 1, real, 0))
    keys = tl.load(leaders + tl.program_id(0) * BLOCKS + blocks, blocks < BLOCKS, LOWEST_KEY)
    best = tl.max(keys)
    _, token_id = _unpack(best)
    tl.store(row + row_tokens + position + 1, token_id, real)
    tl.store(out + tl.program_id(0), tl.where(best == NOT_FINITE_KEY, -1, token_id))


@triton.jit(do_not_specialize=["top"])
def score_kernel(
    batch,
    row_tokens,
    logits,
    stride,
    out,
    top,
    all_ids,
    vocab,
    PER_LANE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """For each, as int32: its next token's logprob and rank, then `top` pairs of logprob and id."""
    _, row, position, _ = _open_position(batch, CHAINED)
    logits += tl.program_id(0).to(tl.int64) * stride
    out += tl.program_id(0) * 2 * (top + 1)
    chosen = tl.load(logits + tl.load(row + row_tokens + position + 1))
    lanes = tl.arange(0, BLOCK)
    lane_peaks, likelier = tl.full([BLOCK], NEVER, tl.float32), tl.zeros([BLOCK], tl.int32)
    lane_keys = tl.full([BLOCK], LOWEST_KEY, tl.int64)
    for first in range(0, all_ids, BLOCK):
        ids = first + lanes
        block = tl.load(logits + ids, ids < all_ids, NEVER)
        lane_peaks = tl.maximum(lane_peaks, block)
        likelier += ((block > chosen) & (ids < vocab)).to(tl.int32)
        lane_keys = tl.maximum(lane_keys, tl.where(ids < vocab, _key(block, ids), LOWEST_KEY))
    largest = tl.max(lane_peaks)
    log_mass = tl.log(_weight_from(logits, all_ids, NEVER, largest, 1.0))
    tl.store(out, (chosen - largest - log_mass).to(tl.int32, bitcast=True))
    tl.store(out + 1, 1 + tl.sum(likelier))

    # Take the best of the lanes' best, then look through that one lane for its successor.
    for place in range(1, top + 1):
        best = tl.max(lane_keys)
        value, token_id = _unpack(best)
        tl.store(out + 2 * place, (value - largest - log_mass).to(tl.int32, bitcast=True))
        tl.store(out + 2 * place + 1, token_id)
        rivals = token_id % BLOCK + tl.arange(0, PER_LANE) * BLOCK
        keys = _key(tl.load(logits + rivals, rivals < vocab), rivals)
        successor = tl.max(tl.where((rivals < vocab) & (keys < best), keys, LOWEST_KEY))
        lane_keys = tl.where(lane_keys == best, successor, lane_keys)


@triton.jit
def process_kernel(batch, logits, adjusted, stride, cutoffs, wanted, vocab, CHAINED: tl.constexpr):
    """Where it is `wanted`, leaves in `logits` what `draw_kernel` drew from."""
    _, row, _, mask = _open_position(batch, CHAINED)
    if tl.load(wanted + tl.program_id(0)) == 0:
        return
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_final_logits(row, mask, logits, adjusted, stride) + ids, ids < vocab, NEVER)
    temperature = _setting(row, layout.TEMPERATURE)
    scaled = values / tl.where(temperature > 0, temperature, 1.0)
    values = tl.where(values >= tl.load(cutoffs + tl.program_id(0)), scaled, NEVER)
    tl.store(logits + tl.program_id(0).to(tl.int64) * stride + ids, values, ids < stride)
