"""The wide items of `attention.py` on Hopper, with the softmax hidden behind the tensor cores.

Shapes and layouts are the same. One warp of a block starts bulk copies of pages into a ring of
tiles in shared memory, and two groups of four take half of an item's 128 rows each. Each starts
one tile's weighted sum before the next tile's softmax, and they take turns at it, so the tensor
cores nearly always have work. Plain Triton cannot say that, so this is in its lower layer, Gluon.
It pays at a head size of 128. At 64 the softmax outlasts the matmuls, and it gains nothing.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tandem.backends.cuda.kernels.attention import NO_PEAK
from tandem.backends.cuda.kernels.common import PAGE, start_next_kernel, wait_for_inputs
from tandem.backends.cuda.layout import ITEM_FIELDS, PARTIAL_SLOTS, ROW_PAGES

ROWS, TILE, STAGES = tl.constexpr(128), tl.constexpr(128), tl.constexpr(2)
HALF, PAGES = tl.constexpr(ROWS // 2), tl.constexpr(TILE // PAGE)
SCORES = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16]))
LINES = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SWIZZLED = tl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
STRIP = tl.constexpr(64)
"""In shared memory a tile is strips of so many dimensions, one after the other."""
_REGISTERS = tl.constexpr(",".join(["=f"] * 64 + ["f"] * 128))
_RESCALE = tl.constexpr(
    "{ .reg .pred same; setp.eq.f32 same, $128, 1.0; setp.eq.and.f32 same, $130, 1.0, same;"
    + "".join(f"mov.b32 ${n}, ${64 + n};" for n in range(64))
    + "vote.sync.all.pred same, same, -1; @same bra.uni DONE;"
    + "".join(f"mul.f32 ${n}, ${n}, ${128 + n};" for n in range(64))
    + "DONE: }"
)
"""A thread's 64 sums, of two rows, times their shares. Far into a context a peak seldom moves, and
a warp whose shares are all 1 skips the products. Gluon cannot branch for one warp."""


def bulk_source(cache: torch.Tensor, head_dim: int) -> TensorDescriptor:
    """The cache as lines of one head, from which a copy takes one page's part of a strip."""
    shape, part = [len(cache) // head_dim, head_dim], [PAGE.value, STRIP.value]
    return TensorDescriptor(cache, shape, [head_dim, 1], part, SWIZZLED.value)


@gluon.jit(do_not_specialize=["section"])
def prompt_attention_kernel(
    step,
    section,
    rows,
    row_stride,
    queries,
    cache,
    out,
    partials,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    WINDOW: gl.constexpr,
    GAP: gl.constexpr,
    SPLIT: gl.constexpr,
    CHAINED: gl.constexpr,
):
    """A ring is its tiles, and for each a barrier that says it is full and one that it is free.

    After the two rings comes a barrier for each half's turn.
    """
    rings = ()
    for _ in gl.static_range(2):
        tiles = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, HEAD_DIM], SWIZZLED)
        rings += ((tiles, _barriers(1), _barriers(2)),)
    rings += (_barriers(1),)
    work = step + gl.load(step + section + 1), gl.load(step + section) * KV_HEADS
    wait_for_inputs(CHAINED)
    start_next_kernel(CHAINED)
    gl.warp_specialize(
        [
            (
                _attend,
                (
                    work,
                    rings,
                    queries,
                    out,
                    partials,
                    gl.constexpr(0),
                    HEADS,
                    KV_HEADS,
                    WINDOW,
                    SPLIT,
                ),
            ),
            (_attend, (work, rings, queries, out, partials, HALF, HEADS, KV_HEADS, WINDOW, SPLIT)),
            (_copy, (work, rings, rows, row_stride, cache, KV_HEADS, GAP)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _barriers(ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def _turns(work):
    """Items come longest first, and blocks take them back and forth, so all get equal work."""
    whole = work[1] // gl.num_programs(0)
    return whole + (_index(whole) < work[1])


@gluon.jit
def _index(turn):
    blocks, block = gl.num_programs(0), gl.program_id(0)
    return turn * blocks + (block if turn % 2 == 0 else blocks - 1 - block)


@gluon.jit
def _item(work, turn, KV_HEADS: gl.constexpr):
    index = _index(turn)
    item = work[0] + index // KV_HEADS * ITEM_FIELDS
    count, start = gl.load(item + 1), gl.load(item + 3)
    return item, index % KV_HEADS, count, start, gl.load(item + 4), gl.load(item + 5)


@gluon.jit
def _copy(work, rings, rows, row_stride, cache, KV_HEADS: gl.constexpr, GAP: gl.constexpr):
    HEAD_DIM: gl.constexpr = rings[0][0].shape[2]
    HEADS_A_PAGE: gl.constexpr = KV_HEADS + GAP // (2 * PAGE * HEAD_DIM)
    copied = 0
    for turn in range(_turns(work)):
        item, kv_head, count, start, first_tile, end_tile = _item(work, turn, KV_HEADS)
        table = rows + gl.load(item + 2).to(gl.int64) * row_stride + ROW_PAGES
        for tile in range(first_tile, end_tile):
            lines = ()
            for page in gl.static_range(PAGES):
                # Lines before the cache's first are copied as zeros.
                at = tile * PAGES + page
                number = gl.load(table + at, at * PAGE < start + count, -1)
                lines += ((number * HEADS_A_PAGE + kv_head) * (2 * PAGE),)
            for plane in gl.static_range(2):
                full, free = rings[plane][1].index(copied % STAGES), rings[plane][2]
                mbarrier.wait(free.index(copied % STAGES), copied // STAGES % 2 ^ 1)
                mbarrier.expect(full, TILE * HEAD_DIM * 2)
                for page in gl.static_range(PAGES):
                    for strip in gl.static_range(HEAD_DIM // STRIP):
                        corner = [lines[page] + plane * PAGE, strip * STRIP]
                        part = _part(rings[plane], copied, strip, page)
                        tma.async_copy_global_to_shared(cache, corner, full, part)
            copied += 1


@gluon.jit
def _part(ring, used, strip, page):
    STRIPS: gl.constexpr = ring[0].shape[2] // STRIP
    parts = ring[0]._reinterpret(gl.bfloat16, [STAGES * STRIPS * PAGES, PAGE, STRIP], SWIZZLED)
    return parts.index((used % STAGES * STRIPS + strip) * PAGES + page)


@gluon.jit
def _clear_past(ring, used, last):
    """The slots after a run's last token may hold NaN, which a weight of 0 would not hide."""
    _take(ring, used)
    if last < TILE:
        slots = gl.arange(0, PAGE, gl.SliceLayout(1, LINES))[:, None]
        for strip in gl.static_range(ring[0].shape[2] // STRIP):
            part = _part(ring, used, strip, last // PAGE)
            part.store(gl.where(slots <= last % PAGE, part.load(LINES), 0.0).to(gl.bfloat16))
        hopper.fence_async_shared()
        gl.thread_barrier()


@gluon.jit
def _attend(
    work,
    rings,
    queries,
    out,
    partials,
    FIRST_ROW: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WINDOW: gl.constexpr,
    SPLIT: gl.constexpr,
):
    GROUP: gl.constexpr = HEADS // KV_HEADS
    HEAD_DIM: gl.constexpr = rings[0][0].shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    lanes = FIRST_ROW + gl.arange(0, HALF, gl.SliceLayout(1, LINES))[:, None]
    dims = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, LINES))[None, :]
    lines = (lanes // GROUP * HEADS + lanes % GROUP) * HEAD_DIM + dims
    tokens = (FIRST_ROW + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))[:, None]) // GROUP
    asking = gl.allocate_shared_memory(gl.bfloat16, [HALF, HEAD_DIM], SWIZZLED)
    used = 0
    for turn in range(_turns(work)):
        item, kv_head, count, start, first_tile, end_tile = _item(work, turn, KV_HEADS)
        first = (gl.load(item).to(gl.int64) * HEADS + kv_head * GROUP) * HEAD_DIM
        asking.store(gl.load(queries + first + lines, lanes < count * GROUP, 0.0))
        hopper.fence_async_shared()
        context = asking, start + tokens, rings, gl.constexpr(FIRST_ROW // HALF)

        _await_turn(rings, FIRST_ROW // HALF, used)
        scoring = _start_scores(asking, rings[0], used)
        _pass_turn(rings, FIRST_ROW // HALF)
        scores = hopper.warpgroup_mma_wait(0, [scoring])
        _give_back(rings[0], used)
        peak = gl.full([HALF, 1], NO_PEAK, gl.float32, SCORES)
        mass = gl.zeros([HALF, 1], gl.float32, SCORES)
        scores = _hide_unseen(scores, first_tile, start + tokens, WINDOW)
        weighted = gl.zeros([HALF, HEAD_DIM], gl.float32, SUMS)
        fractions, share, peak, mass = _softmax(scores, peak, mass, HEAD_DIM)
        state = fractions, share, peak, mass, weighted, used
        first_tile += 1
        if WINDOW is None:
            seen_by_all = gl.minimum(gl.maximum((start + 1) // TILE, first_tile), end_tile)
            state = _walk(state, context, first_tile, seen_by_all, WINDOW, False)
            first_tile = seen_by_all
        state = _walk(state, context, first_tile, end_tile, WINDOW, True)
        fractions, share, peak, mass, weighted, used = state
        weights = _as_operand(fractions, weighted)
        _clear_past(rings[1], used, start + count - 1 - (end_tile - 1) * TILE)
        weighted = _start_sums(weights, weighted, share, rings[1], used)
        weighted = hopper.warpgroup_mma_wait(0, [weighted, weights])[0]
        _give_back(rings[1], used)
        used += 1

        slot = gl.load(item + 6) if SPLIT else -1
        if SPLIT:
            own = FIRST_ROW + gl.arange(0, HALF, gl.SliceLayout(1, SUMS))[:, None]
            slots = slot % PARTIAL_SLOTS + slot // PARTIAL_SLOTS * (own // GROUP)
            partial = partials + (slots * HEADS + kv_head * GROUP + own % GROUP) * (HEAD_DIM + 8)
            real = (own < count * GROUP) & (slot >= 0)
            across = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, SUMS))[None, :]
            gl.store(partial + across, weighted, real)
            # All eight spare floats: with a narrower store, ptxas spills in the loops above.
            spare = gl.arange(0, 8, gl.SliceLayout(0, SUMS))[None, :]
            gl.store(partial + HEAD_DIM + spare, gl.where(spare == 0, peak, mass), real)
        result = (weighted * gl.convert_layout(1 / mass, SUMS)).to(gl.bfloat16)
        real = (lanes < count * GROUP) & (slot < 0)
        gl.store(out + first + lines, gl.convert_layout(result, LINES), real)


@gluon.jit
def _walk(state, context, first_tile, end_tile, WINDOW: gl.constexpr, MASKED: gl.constexpr):
    """A tile's `fractions` wait in the state, with the `share` that the sums so far are to keep."""
    queries, positions, rings = context[:3]
    fractions, share, peak, mass, weighted, used = state
    for tile in range(first_tile, end_tile):
        weights = _as_operand(fractions, weighted)
        _await_turn(rings, context[3], used + 1)
        scoring = _start_scores(queries, rings[0], used + 1)
        summing = _start_sums(weights, weighted, share, rings[1], used)
        _pass_turn(rings, context[3])
        scores = hopper.warpgroup_mma_wait(1, [scoring])
        _give_back(rings[0], used + 1)
        if MASKED:
            scores = _hide_unseen(scores, tile, positions, WINDOW)
        fractions, share, peak, mass = _softmax(scores, peak, mass, weighted.shape[1])
        _take(rings[1], used)  # Returns at once. Without its branch ptxas hoists the wait below.
        weighted = hopper.warpgroup_mma_wait(0, [summing, weights])[0]
        _give_back(rings[1], used)
        used += 1
    return fractions, share, peak, mass, weighted, used


@gluon.jit
def _start_scores(queries, ring, used):
    keys, unset = _take(ring, used).permute((1, 0)), gl.zeros([HALF, TILE], gl.float32, SCORES)
    return hopper.warpgroup_mma(queries, keys, unset, use_acc=False, is_async=True)


@gluon.jit
def _start_sums(weights, weighted, share, ring, used):
    both = weighted, gl.convert_layout(share, weighted.type.layout)
    weighted = gl.inline_asm_elementwise(_RESCALE, _REGISTERS, both, gl.float32, True, pack=64)
    return hopper.warpgroup_mma(weights, _take(ring, used), weighted, is_async=True)


@gluon.jit
def _await_turn(rings, WHO: gl.constexpr, used):
    """The halves start their matmuls in turn, so that their softmaxes do not coincide."""
    mbarrier.wait(rings[2].index(WHO), used % 2 ^ (1 - WHO))


@gluon.jit
def _pass_turn(rings, WHO: gl.constexpr):
    mbarrier.arrive(rings[2].index(1 - WHO))


@gluon.jit
def _take(ring, used):
    mbarrier.wait(ring[1].index(used % STAGES), used // STAGES % 2)
    return ring[0].index(used % STAGES)


@gluon.jit
def _give_back(ring, used):
    mbarrier.arrive(ring[2].index(used % STAGES))


@gluon.jit
def _hide_unseen(scores, tile, positions, WINDOW: gl.constexpr):
    offsets = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    # Two bits of a column come from the thread. The rest are constants, and need no registers.
    columns, last = offsets & ~6, positions - tile * TILE - (offsets & 6)
    visible = columns <= last
    if WINDOW is not None:
        visible &= columns > last - WINDOW
    return gl.where(visible, scores, -float("inf"))


@gluon.jit
def _softmax(scores, old_peak, mass, HEAD_DIM: gl.constexpr):
    SCALE: gl.constexpr = 1.4426950408889634 / HEAD_DIM**0.5
    peak = gl.maximum(gl.max(scores, 1)[:, None] * SCALE, old_peak)
    fractions, share = gl.exp2(gl.fma(scores, SCALE, -peak)), gl.exp2(old_peak - peak)
    return fractions, share, peak, gl.fma(mass, share, gl.sum(fractions, 1)[:, None])


@gluon.jit
def _as_operand(fractions, weighted):
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, weighted.type.layout, 2)
    # Impure, so that it stays ahead of the next scores, which need its inputs' registers.
    weights = gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [fractions], gl.bfloat16, is_pure=False, pack=2
    )
    return gl.convert_layout(weights, OPERAND)
