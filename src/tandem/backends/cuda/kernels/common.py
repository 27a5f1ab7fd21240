"""Pieces that several kernels share."""

import triton
import triton.language as tl

from tandem import messages

PAGE = tl.constexpr(messages.PAGE_SIZE)


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    """Blocks until every earlier kernel is done. Each block must reach it, or the chain breaks."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def start_next_kernel(CHAINED: tl.constexpr):
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def widen(values):
    """To BF16: exactly, from the bits of FP8 (E4M3), which Ampere cannot convert itself."""
    if values.dtype == tl.uint8:
        # Move sign, exponent and mantissa into place, then multiply by 2^120 to correct the bias.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, bias, zero;
            mov.b32 bias, 0x7b807b80;
            mov.b32 zero, 0x80008000;
            prmt.b32 low, $2, 0, 0x9180;
            prmt.b32 high, $2, 0, 0xb3a2;
            shl.b32 low, low, 4;
            shl.b32 high, high, 4;
            and.b32 low, low, 0x87f087f0;
            and.b32 high, high, 0x87f087f0;
            fma.rn.bf16x2 $0, low, bias, zero;
            fma.rn.bf16x2 $1, high, bias, zero;
            }""",
            "=r,=r,r",
            [values],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    return values


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """float32 to BF16, or to the bits of FP8 (E4M3), saturating. Both round to nearest even."""
    if dtype == tl.uint8:
        sign = (values.to(tl.uint32, bitcast=True) >> 24) & 0x80
        bias = tl.full([], 7 << 23, tl.int32).to(tl.float32, bitcast=True)  # 2^-120
        bits = (tl.minimum(tl.abs(values), 448.0) * bias).to(tl.uint32, bitcast=True)
        values = sign | ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20)
    return values.to(dtype)


@triton.jit
def activate(x, NAME: tl.constexpr):
    """By a `nodes.Activation`."""
    if NAME == "sigmoid":
        x = tl.sigmoid(x)
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    elif NAME == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif NAME == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(NAME == "identity")
    return x


@triton.jit
def ordered(bits):
    """Maps a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def prefetch(start, count):
    """So many values into L2, both in multiples of 16 bytes. Needs Hopper."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred p;
        mov.u32 $0, %tid.x;
        setp.eq.u32 p, $0, 0;
        @p cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [start, tl.cast(count * start.dtype.element_ty.itemsize, tl.int32)],
        tl.int32,
        False,
        1,
    )
