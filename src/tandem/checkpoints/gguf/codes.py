"""The numbers by which GGUF names types. The gguf package has them too, but is slow to import."""

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
"""Of tokens."""

_BY_BLOCK = {
    1: "F32 0 4, F16 1 2, I8 24 1, I16 25 2, I32 26 4, I64 27 8, F64 28 8, BF16 30 2",
    32: "Q4_0 2 18, Q4_1 3 20, Q5_0 6 22, Q5_1 7 24, Q8_0 8 34, Q8_1 9 40, IQ4_NL 20 18, "
    "MXFP4 39 17",
    64: "NVFP4 40 36",
    128: "Q1_0 41 18",
    256: "Q2_K 10 84, Q3_K 11 110, Q4_K 12 144, Q5_K 13 176, Q6_K 14 210, Q8_K 15 292, "
    "IQ2_XXS 16 66, IQ2_XS 17 74, IQ3_XXS 18 98, IQ1_S 19 50, IQ3_S 21 110, IQ2_S 22 82, "
    "IQ4_XS 23 136, IQ1_M 29 56, TQ1_0 34 54, TQ2_0 35 66",
}
"""By the values in a block: each type's name, its number, and the bytes of a block."""
TENSOR_TYPES = {
    int(number): (name, values, int(size))
    for values, listed in _BY_BLOCK.items()
    for name, number, size in map(str.split, listed.split(","))
}
BLOCK_BYTES = {name: size for name, _, size in TENSOR_TYPES.values()}
