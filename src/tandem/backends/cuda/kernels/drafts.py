"""Verifying drafts and moving them about: one block for each span of `DeviceDrafts`."""

import triton
import triton.language as tl

from tandem.backends.backend import NGRAM_LENGTHS
from tandem.backends.cuda.kernels.common import wait_for_inputs
from tandem.messages import MAX_DRAFT_TOKENS

LANES = tl.constexpr(triton.next_power_of_2(MAX_DRAFT_TOKENS + 1))
BLOCK = tl.constexpr(4096)
LONGEST = tl.constexpr(max(NGRAM_LENGTHS))
LENGTH_BITS = tl.constexpr(sum(1 << length for length in NGRAM_LENGTHS))


@triton.jit
def _open_span(spans, accepted, CHAINED: tl.constexpr):
    wait_for_inputs(CHAINED)
    span = spans + tl.program_id(0) * 4
    row = tl.load(span).to(tl.int64)
    first = tl.load(span + 1) + tl.minimum(tl.load(accepted + row), tl.load(span + 3))
    return row, first, tl.load(span + 2)


@triton.jit
def verify_kernel(spans, accepted, drawn, replaced, CHAINED: tl.constexpr):
    """Each draw has replaced the draft that guessed it."""
    row, first, count = _open_span(spans, accepted, CHAINED)
    lanes = tl.arange(0, LANES)
    draws = tl.load(drawn + first + lanes, lanes < count, 0)
    drafts = tl.load(replaced + first + lanes, lanes < count, 0)
    tl.store(accepted + row, tl.min(tl.where(draws != drafts, lanes, count)))


@triton.jit
def look_up_kernel(spans, accepted, tokens, stride, CHAINED: tl.constexpr):
    row, known, count = _open_span(spans, accepted, CHAINED)
    tokens += row * stride
    best = tl.zeros([BLOCK], tl.int64)
    for start in range(0, known, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        same, length = ends < known, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(1, LONGEST + 1):
            same &= ends >= back
            ending = tl.load(tokens + tl.maximum(known - back, 0))
            same &= tl.load(tokens + ends - back, same, -1) == ending
            if (LENGTH_BITS >> back) & 1:
                length = tl.where(same, back, length)
        best = tl.maximum(best, tl.where(ends < known, (length << 32) + ends, 0))
    # A match near the end means that the text is repeating, with that period.
    end, lanes = tl.max(best).to(tl.int32), tl.arange(0, LANES)
    following = tl.load(tokens + end + lanes % (known - end))
    tl.store(tokens + known + lanes, following, lanes < count)


@triton.jit(do_not_specialize=["vocab"])
def copy_kernel(spans, source, target, vocab, CHAINED: tl.constexpr):
    """A side is its right drafts, its tokens and their stride. One may lack the other's padding."""
    row, first, count = _open_span(spans, source[0], CHAINED)
    at = tl.arange(0, LANES)
    token_ids = tl.load(source[1] + row * source[2] + first + at, at < count, 0)
    tl.store(target[1] + row * target[2] + first + at, tl.minimum(token_ids, vocab - 1), at < count)
    tl.store(target[0] + row, tl.load(source[0] + row))
