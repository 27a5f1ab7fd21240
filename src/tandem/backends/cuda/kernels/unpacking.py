"""Quantized weights, unpacked in registers. One layout, in `../packing.py`, serves every format.

A matrix is four tables of int32 with a row for each output: its codes' low plane and high plane,
its scales, and their factors. In a plane of four bits, 32 inputs are four words. Input 8j + 2c + h
is nibble j of half h of word c, so a shift and a mask give the pair that thread c of each four
feeds to the tensor cores. Planes of two bits or one lay two or four such words over each other.

Triton unpacks a tile where the tensor cores want it only if all of it follows from loads and
constants, element by element. Otherwise the widened tile goes through shared memory. So a fifth
table holds 0, 1, 2 and so on, and a tile loads its shifts from there.
"""

import triton
import triton.language as tl

_ONES = tl.constexpr(0x3F803F80)
_MINUS_ZEROS = tl.constexpr(0x80008000)


@triton.jit
def unpack_tile(weights, lines, inside, first_k, K: tl.constexpr, L: tl.constexpr):
    """BF16 [lines, K]. Lines that are not `inside`, and inputs past the last block, are zero."""
    N: tl.constexpr = lines.shape[0]
    GROUPS: tl.constexpr = max(K // L.group, 1)
    place = lines.to(tl.int64), inside, first_k
    counting = weights[4]
    low = as_nibbles(_load_span(weights[0], place, K, L.inputs, 32, 32 * L.low), counting, L.low)
    high, factors = None, None
    if L.high:
        high = _load_span(weights[1], place, K, L.inputs, 32, 32 * L.high)
        high = as_nibbles(high, counting, L.high)
    entries = _load_span(weights[2], place, K, L.inputs, L.group, L.scale_bits)
    IN_WORD: tl.constexpr = 32 // L.scale_bits
    if IN_WORD > GROUPS:
        entries = _shifted(entries, counting + first_k // L.group % IN_WORD, GROUPS, L.scale_bits)
    elif IN_WORD > 1:
        entries = _shifted(entries, counting, IN_WORD, L.scale_bits)
    if L.factors:
        factors = _spread(_load_span(weights[3], place, K, L.inputs, 256, 32), GROUPS)
    scale, minimum, zero = read_scales(entries, factors, L)

    first, second = read_codes(low, high, L)
    SHAPE: tl.constexpr = (N, K // 32, 1, 1, 4)
    bit = tl.load(counting + tl.arange(0, 2))
    j = bit[None, None, :, None, None], bit[None, None, None, :, None]
    pairs = read_pair(tl.reshape(first, SHAPE), tl.reshape(second, SHAPE), *j, L)
    pairs = tl.reshape(pairs, (N, K // 2))

    # First each code's level, less an integer, exactly. Then one rounding.
    if L.exponent_bits:
        pairs = _fma_pairs(pairs, (255 - 2 ** (L.exponent_bits - 1)) * 0x800080, _MINUS_ZEROS)
    elif L.level_bits == 8:
        # BF16 has seven bits for a code, so the eighth chooses between 128 and 256 to take away.
        sevens, eighth = (
            _mask_xor(pairs, 0x7F007F, 0x43004300),
            _mask_xor(pairs, 0x800080, 0xC380C380),
        )
        pairs = _fma_pairs(sevens, _ONES, eighth)
        minimum += (128 - zero).to(tl.float32) * scale
    else:
        if L.minimums:  # From the middle, the rounding of scale and minimum counts least.
            zero += 2 ** (L.level_bits - 1)
            minimum = tl.fma(zero.to(tl.float32), scale, minimum)
        pairs = _mask_xor(pairs, (2**L.level_bits - 1) * 0x10001, 0x43004300)
        pairs = _fma_pairs(pairs, _ONES, _spread(zero * 0x10001 - 0x3CFF3D00, K // 2))
    if L.minimums or (L.level_bits == 8 and L.zeros):
        pairs = _fma_pairs(pairs, _spread(_twice(scale), K // 2), _spread(_twice(minimum), K // 2))
    else:
        pairs = _fma_pairs(pairs, _spread(_twice(scale), K // 2), _MINUS_ZEROS)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (N, K)).to(tl.bfloat16, bitcast=True)


@triton.jit
def read_scales(entries, factors, L: tl.constexpr):
    """Each group's scale, minimum and integer zero, from the low bits of its entry."""
    minimum, zero = tl.zeros(entries.shape, tl.float32), tl.full(entries.shape, L.zero, tl.int32)
    if L.scales == "F32":
        scale = as_float(entries & -256)
        if L.zeros:
            zero = entries & 255
    elif L.scales == "F16":
        scale, minimum = _half(entries), _half(entries >> 16) if L.minimums else minimum
    elif L.scales == "BF16":
        scale = as_float(entries << 16)
    elif L.scales == "E8M0":
        scale = as_float((entries & 255) << 23)
    elif L.scales == "E4M3":
        scale = as_float(entries << 24 >> 4 & -0x78100000) * 2.0**120
    elif L.scales == "I8":
        scale = (entries << 24 >> 24).to(tl.float32)
        if L.minimums:
            minimum = (entries << 16 >> 24).to(tl.float32)
    else:
        scale, minimum = (entries & 15).to(tl.float32), (entries >> 4 & 15).to(tl.float32)
    if L.factors and L.minimums:
        scale, minimum = scale * _half(factors), minimum * _half(factors >> 16)
    elif L.factors:
        scale *= as_float(factors)
    return scale, minimum, zero


@triton.jit
def read_codes(low, high, L: tl.constexpr):
    """What `_pair` needs, four words for every 32 inputs: eight nibbles, or eight bytes in two."""
    first = low | high << 2 if L.low + L.high == 3 else low
    second = first
    if L.table is not None:
        first, second = _look_up(first, L), _look_up(first >> 16, L)
    elif L.low + L.high > 4:
        first, second = _merge(first, high << 4, 0x0F0F0F0F), _merge(first >> 4, high, 0x0F0F0F0F)
    return first, second


@triton.jit
def read_pair(first, second, half, odd, L: tl.constexpr):
    """Each word's pair j. Floats become tiny BF16. Integers keep other bits above their own."""
    j = 2 * half + odd
    if L.table is not None:
        pairs = pick_bytes(first, second, j * 0x101 + 0x400)
    elif L.exponent_bits == 2:
        # One product puts magnitudes and signs in place. The units that shift and mask are busier.
        codes = first >> 8 * half & 0xF000F << 4 * odd
        pairs = codes * (0x1040 >> 4 * odd) & -0x7E3F7E40
    elif L.low + L.high <= 4:
        pairs = first >> 4 * j
    else:
        pairs = pick_bytes(first, second, (odd * 4 + half) * 0x1111 + 0x2200)
        if L.exponent_bits:
            pairs = _mask_xor(pairs, 0x80008000, pairs << 4 & 0x7F007F0)
    return pairs


@triton.jit
def as_nibbles(words, counting, BITS: tl.constexpr):
    """A plane as if it had four bits."""
    if BITS < 4:
        words = _shifted(words, counting, 4 // BITS, BITS) & 0x11111111 * (2**BITS - 1)
    return words


@triton.jit
def _shifted(words, counting, COUNT: tl.constexpr, BITS: tl.constexpr):
    """Each word so many times, each time further down."""
    steps = tl.arange(0, COUNT) if counting is None else tl.load(counting + tl.arange(0, COUNT))
    shifted = words[:, :, None] >> steps[None, None, :] * BITS
    return tl.reshape(shifted, (words.shape[0], words.shape[1] * COUNT))


@triton.jit
def _look_up(nibbles, L: tl.constexpr):
    """The levels of the lowest four, a byte each."""
    TABLE: tl.constexpr = L.table
    if L.low + L.high == 3:
        levels = pick_bytes(TABLE[0], TABLE[1], nibbles)
    else:
        ranks, upper = nibbles & 0x7777, _mask_xor(nibbles >> 1, 0x4444, 0x3210)
        levels = pick_bytes(
            pick_bytes(TABLE[0], TABLE[1], ranks), pick_bytes(TABLE[2], TABLE[3], ranks), upper
        )
    return levels


@triton.constexpr_function
def row_words(inputs, each, bits):
    """Of a table that has so many bits for `each` inputs."""
    return -(-inputs // each * bits // 32)


@triton.jit
def _load_span(
    table, place, K: tl.constexpr, INPUTS: tl.constexpr, EACH: tl.constexpr, BITS: tl.constexpr
):
    """The words that serve `K` inputs, of a table that has so many bits for `EACH`."""
    lines, inside, first_k = place
    COUNT: tl.constexpr = max(K * BITS // EACH // 32, 1)
    ROW: tl.constexpr = row_words(INPUTS, EACH, BITS)
    words = first_k // max(K, 32 * EACH // BITS) * COUNT + tl.arange(0, COUNT)[None, :]
    inside = inside[:, None]
    if INPUTS % K:
        inside &= words < ROW
    return tl.load(table + lines[:, None] * ROW + words, inside, 0)


@triton.jit
def _spread(values, WIDTH: tl.constexpr):
    """Repeats each column, to that many in all."""
    SHAPE: tl.constexpr = (values.shape[0], values.shape[1], WIDTH // values.shape[1])
    return tl.reshape(tl.broadcast_to(values[:, :, None], SHAPE), (values.shape[0], WIDTH))


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _instruction(TEXT: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _fma_pairs(a, b, c):
    return _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)


@triton.jit
def pick_bytes(a, b, nibbles):
    return _instruction("prmt.b32 $0, $1, $2, $3;", a, b, nibbles)


@triton.jit
def _mask_xor(a, mask, c):
    """`a & mask ^ c`, which with two constants the compiler would leave as two instructions."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0x6a;", a, mask, c)


@triton.jit
def _merge(a, b, mask):
    """`a` where the mask is set, else `b`."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xe4;", a, b, mask)


@triton.jit
def _twice(values):
    """Rounded to BF16, in both halves of a word."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [values], tl.int32, True, 1
    )
