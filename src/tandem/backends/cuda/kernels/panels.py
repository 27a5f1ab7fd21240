"""Weights as the CPU packs them, unpacked for the tensor cores. See `csrc/formats.h`.

`P` is a `host_experts.Panels`. A tile is held as [blocks, inputs of a block, outputs], since a
panel has its outputs side by side.
"""

import triton
import triton.language as tl

from tandem.backends.cuda.kernels.unpacking import as_float, pick_bytes


@triton.jit
def panel_tile(expert, first_n, first_k, N: tl.constexpr, K: tl.constexpr, P: tl.constexpr):
    """BF16 [K, N], from a pointer to an expert's bytes. It is zero outside the matrix."""
    BLOCKS: tl.constexpr = (P.inputs + 31) // 32
    n = first_n + tl.arange(0, N)[None, None, :]
    block = first_k // 32 + tl.arange(0, K // 32)[:, None, None]
    place = n % 32, (n < (P.outputs + 31) // 32 * 32) & (block < BLOCKS)
    piece, factors = n // 32 * BLOCKS + block, expert
    if P.factor_blocks:
        each = n // 32 * ((BLOCKS + P.factor_blocks - 1) // P.factor_blocks)
        factors = expert + P.factors + (each + block // P.factor_blocks) * 128
    if P.scales == "None":
        pair = tl.arange(0, 16)[None, :, None]
        if P.tiled:
            pairs = _piece(expert, piece, 2048, P) + pair * 128
        else:
            pairs = _piece(expert, piece * 16 + pair, 8 * P.bits, P)
        both = _load(pairs, place, tl.int32 if P.bits == 16 else tl.int16).to(tl.int32)
        bits = _spread(both, tl.arange(0, 2) * P.bits)
        if P.bits == 16:
            values = as_float(bits << 16)
        else:
            values = _fp8(bits) * _load(factors, place, tl.float32)
    else:
        start = _piece(expert, piece, P.scale_bytes + 128 * P.bits, P)
        values = _dequantize(_levels(start + P.scale_bytes, place, P), start, factors, place, P)
    return tl.reshape(values, (K, N)).to(tl.bfloat16)


@triton.jit
def _piece(expert, piece, BYTES: tl.constexpr, P: tl.constexpr):
    return expert + P.start + (piece % 4 * P.gap + piece // 4 * BYTES if P.gap else piece * BYTES)


@triton.jit
def _load(rows, place, dtype: tl.constexpr):
    """Each row of bytes has a value for each of a panel's outputs."""
    return tl.load(rows.to(tl.pointer_type(dtype)) + place[0], place[1], 0)


@triton.jit
def _spread(words, shifts):
    """[blocks, words, outputs] to 32 inputs for each block."""
    shifted = words[:, :, None, :] >> shifts[None, None, :, None]
    return tl.reshape(shifted, (words.shape[0], 32, words.shape[2]))


@triton.jit
def _planes(start, place, BITS: tl.constexpr):
    words = _load(start + tl.arange(0, BITS)[None, :, None] * 128, place, tl.int32)
    field = tl.arange(0, 32 // BITS)
    return _spread(words, field // 4 * BITS + field % 4 * 8) & 2**BITS - 1


@triton.jit
def _levels(planes, place, P: tl.constexpr):
    """As [blocks, halves, 16, outputs]. Those with a sign, or from a table, are 128 too high."""
    LOW: tl.constexpr = 8 if P.bits == 8 else 2 if P.bits < 4 else 4
    codes = _planes(planes, place, LOW)
    if P.bits > LOW:
        codes |= _planes(planes + 128 * LOW, place, P.bits - LOW) << LOW
    if P.levels is not None:
        LEVELS: tl.constexpr = P.levels
        low = pick_bytes(LEVELS[0], LEVELS[1], codes & 7)
        codes = tl.where(codes < 8, low, pick_bytes(LEVELS[2], LEVELS[3], codes & 7)) & 255
    if P.bits == 8 or P.levels is not None:
        codes ^= 128
    if P.paired:
        codes = tl.reshape(codes, (codes.shape[0], 8, 2, 2, codes.shape[2])).permute(0, 2, 1, 3, 4)
    return tl.reshape(codes, (codes.shape[0], 2, 16, place[0].shape[2]))


@triton.jit
def _dequantize(levels, start, factors, place, P: tl.constexpr):
    zero = tl.full((1, 1, 1), P.zero + 128 * (P.bits == 8 or P.levels is not None), tl.int32)
    factor, minimum = 1.0, tl.zeros((1, 1, 1), tl.float32)
    if P.factor_blocks:
        factor = _load(factors, place, tl.float32 if P.words else tl.float16).to(tl.float32)
    if P.scales == "Word":
        word = factor.to(tl.int32, bitcast=True)
        scale, zero = as_float(word & -256), word & 255
    elif P.scales == "Half" or P.scales == "HalfWithMin":
        scale = _load(start, place, tl.float16).to(tl.float32)
        if P.scales == "HalfWithMin":
            minimum = _load(start + 64, place, tl.float16).to(tl.float32)
    else:
        PAIR: tl.constexpr = P.scale_bytes == 64 and P.scales != "ByteWithMin"
        halves = tl.arange(0, 1 + PAIR)[None, :, None]
        byte = _load(start + halves * 32, place, tl.int8).to(tl.int32)
        if P.scales == "Exponent":
            scale = as_float(tl.maximum((byte & 255) - 1, 0) << 23)
        elif P.scales == "FloatPair":
            scale = _fp8(byte) * 0.5 * factor
        else:
            scale = (byte & 15 if P.scales == "NibblePairs" else byte).to(tl.float32) * factor
        if P.scales == "NibblePairs" or P.scales == "ByteWithMin":
            second = byte >> 4 & 15 if PAIR else _load(start + 32, place, tl.int8)
            minimum = second.to(tl.float32) * _load(factors + 64, place, tl.float16).to(tl.float32)
    # As the low bits of 2^23, which spares the GPU's slow conversion.
    centred = as_float(levels | 0x4B000000) - as_float(zero | 0x4B000000)[:, :, None, :]
    return tl.fma(centred, scale[:, :, None, :], minimum[:, :, None, :])


@triton.jit
def _fp8(bits):
    return as_float(bits << 24 >> 4 & -0x78100000) * 2.0**120
