"""GGUF's block types, unpacked into codes and scales. Nothing is rounded."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tandem.checkpoints.gguf.codes import BLOCK_BYTES
from tandem.checkpoints.quantized import (
    FACTOR_GROUP,
    MXFP4,
    NVFP4,
    Q4_0,
    Q8_0,
    Array,
    Fields,
    Format,
    Quantized,
    cast,
    library,
    look_up,
    split_bits,
    to_float32,
    view,
)


def unpack_blocks(rows: Array, dtype: str) -> Quantized:
    (kind, read), size = TYPES[dtype], BLOCK_BYTES[dtype]
    found = {name: x.reshape(len(rows), -1) for name, x in read(rows.reshape(-1, size)).items()}
    if kind is NVFP4:
        found["scale_factors"] = found["scales"][:, :: FACTOR_GROUP // kind.group] * 0 + 1
    return Quantized(kind, **found)


def _half(blocks: Array, at: int) -> Array:
    return to_float32(blocks[:, at : at + 2], "F16")


def _join(*parts: Array) -> Array:
    return library(parts[0]).concatenate(parts, 1)


def _small(codes: Array, scales: Array, factors: Array) -> Fields:
    return {"codes": codes, "scales": cast(scales, "float32"), "scale_factors": factors}


def _less(minimums: Array, factors: Array) -> Fields:
    return {"minimums": cast(minimums, "float32"), "minimum_factors": -factors}


def _legacy(b: Array, fifth: bool = False, minimum: bool = False) -> Fields:
    codes = split_bits(b[:, -16:], 4, 16)
    if fifth:
        codes |= split_bits(b[:, -20:-16], 1) << 4
    return {"codes": codes, "scales": _half(b, 0)} | ({"minimums": _half(b, 2)} if minimum else {})


def _q8_0(b: Array) -> Fields:
    return {"codes": b[:, 2:] ^ 128, "scales": _half(b, 0)}


def _mxfp4(b: Array) -> Fields:
    return {"codes": split_bits(b[:, 1:], 4, 16), "scales": to_float32(b[:, :1], "E8M0")}


def _nvfp4(b: Array) -> Fields:
    scales = to_float32((b[:, :4] & 127) * (b[:, :4] != 127), "E4M3")
    return {"codes": split_bits(b[:, 4:], 4, 8), "scales": scales}


def _q2_k(b: Array) -> Fields:
    small = _small(split_bits(b[:, 16:80], 2, 32), b[:, :16] & 15, _half(b, 80))
    return small | _less(b[:, :16] >> 4, _half(b, 82))


def _q3_k(b: Array) -> Fields:
    codes = split_bits(b[:, 32:96], 2, 32) | split_bits(b[:, :32], 1, 32) << 2
    scales = split_bits(b[:, 96:104], 4, 8) | split_bits(b[:, 104:108], 2, 4) << 4
    return _small(codes, cast(scales, "float32") - 32, _half(b, 108))


def _q4_k(b: Array, fifth: bool = False) -> Fields:
    codes = split_bits(b[:, -128:], 4, 32)
    if fifth:
        codes |= split_bits(b[:, 16:48], 1, 32) << 4
    scales, minimums = (
        _join(first & 63, low | first >> 6 << 4)
        for first, low in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _small(codes, scales, _half(b, 0)) | _less(minimums, _half(b, 2))


def _q6_k(b: Array) -> Fields:
    codes = split_bits(b[:, :128], 4, 64) | split_bits(b[:, 128:192], 2, 32) << 4
    return _small(codes, to_float32(b[:, 192:208], "I8"), _half(b, 208))


def _iq4_xs(b: Array) -> Fields:
    scales = split_bits(b[:, 4:8], 4) | split_bits(b[:, 2:4], 2) << 4
    return _small(split_bits(b[:, 8:], 4, 16), cast(scales, "float32") - 32, _half(b, 0))


def _tq1_0(b: Array) -> Fields:
    """A byte is a fraction, whose digits in base 3 are the codes."""
    runs = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    digits = [cast(run * 3**place, "int16") for run, count in runs for place in range(count)]
    return {"codes": cast(_join(*digits) * 3 >> 8, "uint8"), "scales": _half(b, 52)}


def _tq2_0(b: Array) -> Fields:
    return {"codes": split_bits(b[:, :64], 2, 32), "scales": _half(b, 64)}


# The types below pick several magnitudes at once from a grid, and have odd scales. A code is a
# magnitude's rank, with a sign bit above it.


def _ranks(dtype: str, low: Array, high: Array | None = None) -> Array:
    from gguf import quants

    owner = getattr(quants, dtype)
    owner.init_grid()
    points = cast(low, "int32") | (0 if high is None else cast(high, "int32") << 8)
    ranks = np.searchsorted(owner.grid_map, owner.grid[0, 0])
    return look_up(ranks, points, np.uint8).reshape(len(low), -1)


def _even_signs(sevens: Array) -> Array:
    """The eighth of each eight makes their number even."""
    eights = [seven | seven.bit_count() % 2 << 7 for seven in range(128)]
    return split_bits(look_up(eights, sevens, np.uint8).reshape(len(sevens), -1), 1)


def _signs_and_scales(words: Array) -> tuple[Array, Array]:
    """Each word has four times seven signs, then a scale."""
    sevens = split_bits(words.reshape(-1, 4), 7).reshape(len(words), -1)
    return _even_signs(sevens), words.reshape(len(words), -1, 4)[..., 3] >> 4


def _iq2_xxs(b: Array) -> Fields:
    pairs = b[:, 2:].reshape(len(b), 8, 2, 4)
    signs, scales = _signs_and_scales(pairs[:, :, 1])
    return _small(_ranks("IQ2_XXS", pairs[:, :, 0]) | signs << 2, 2 * scales + 1, _half(b, 0) / 8)


def _iq2_xs(b: Array) -> Fields:
    low, high = b[:, 2:66:2], b[:, 3:66:2]
    codes = _ranks("IQ2_XS", low, high & 1) | _even_signs(high >> 1) << 2
    return _small(codes, 2 * split_bits(b[:, 66:], 4) + 1, _half(b, 0) / 8)


def _iq2_s(b: Array) -> Fields:
    codes = (
        _ranks("IQ2_S", b[:, 2:34], split_bits(b[:, 66:74], 2)) | split_bits(b[:, 34:66], 1) << 2
    )
    return _small(codes, 2 * split_bits(b[:, 74:], 4) + 1, _half(b, 0) / 8)


def _iq3_xxs(b: Array) -> Fields:
    signs, scales = _signs_and_scales(b[:, 66:])
    return _small(_ranks("IQ3_XXS", b[:, 2:66]) | signs << 3, 2 * scales + 1, _half(b, 0) / 4)


def _iq3_s(b: Array) -> Fields:
    ranks = _ranks("IQ3_S", b[:, 2:66], split_bits(b[:, 66:74], 1))
    codes = ranks | split_bits(b[:, 74:106], 1) << 3
    return _small(codes, 2 * split_bits(b[:, 106:], 4) + 1, _half(b, 0))


def _iq1_s(b: Array) -> Fields:
    """In place of a sign, a bit says whether -1, 0 and 1 move down or up by an eighth."""
    threes = split_bits(b[:, 34:].reshape(-1, 2), 3).reshape(len(b), 8, 5)
    ranks = _ranks("IQ1_S", b[:, 2:34], threes[..., :4].reshape(len(b), -1))
    codes = ranks.reshape(len(b), 8, 32) | (b[:, 35::2] >> 7 << 2)[..., None]
    return _small(codes, 2 * threes[..., 4] + 1, _half(b, 0) / 8)


def _iq1_m(b: Array) -> Fields:
    high = split_bits(b[:, 32:48], 4)
    codes = (
        _ranks("IQ1_M", b[:, :32], high & 7).reshape(len(b), 32, 8) | (high >> 3 << 2)[..., None]
    )
    scales = split_bits(b[:, 48:].reshape(-1, 2), 3)[:, :4].reshape(len(b), -1)
    factors = view(b[:, 49::4] >> 4 | b[:, 51::4] & 0xF0, "float16")
    return _small(codes, 2 * scales + 1, cast(factors, "float32") / 8)


def _signed(group: int, *magnitudes: int) -> Format:
    levels = (*magnitudes, *(-magnitude for magnitude in magnitudes))
    return Format(len(levels).bit_length() - 1, group, "I8", levels=levels)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ1 = Format(3, 32, "I8", levels=(-7, 1, 9, 0, -9, -1, 7, 0))
_TERNARY = Format(2, 256, "F32", zero=1)
TYPES: dict[str, tuple[Format, Callable[[Array], Fields]]] = {
    "Q4_0": (Q4_0, _legacy),
    "Q4_1": (Format(4, 32, "F16", minimums=True), partial(_legacy, minimum=True)),
    "Q5_0": (Format(5, 32, "F16", zero=16), partial(_legacy, fifth=True)),
    "Q5_1": (Format(5, 32, "F16", minimums=True), partial(_legacy, fifth=True, minimum=True)),
    "Q8_0": (Q8_0, _q8_0),
    "Q2_K": (Format(2, 16, "U4", minimums=True), _q2_k),
    "Q3_K": (Format(3, 16, "I8", zero=4), _q3_k),
    "Q4_K": (Format(4, 32, "I8", minimums=True), _q4_k),
    "Q5_K": (Format(5, 32, "I8", minimums=True), partial(_q4_k, fifth=True)),
    "Q6_K": (Format(6, 16, "I8", zero=32), _q6_k),
    "IQ4_NL": (Format(4, 32, "F16", levels=_IQ4), _legacy),
    "IQ4_XS": (Format(4, 32, "I8", levels=_IQ4), _iq4_xs),
    "MXFP4": (MXFP4, _mxfp4),
    "NVFP4": (NVFP4, _nvfp4),
    "TQ1_0": (_TERNARY, _tq1_0),
    "TQ2_0": (_TERNARY, _tq2_0),
    "IQ1_S": (_IQ1, _iq1_s),
    "IQ1_M": (replace(_IQ1, group=16), _iq1_m),
    "IQ2_XXS": (_signed(32, 8, 25, 43, 0), _iq2_xxs),
    "IQ2_XS": (_signed(16, 8, 25, 43, 0), _iq2_xs),
    "IQ2_S": (_signed(16, 8, 25, 43, 0), _iq2_s),
    "IQ3_XXS": (_signed(32, 4, 12, 20, 28, 36, 44, 52, 62), _iq3_xxs),
    "IQ3_S": (_signed(32, 1, 3, 5, 7, 9, 11, 13, 15), _iq3_s),
}
