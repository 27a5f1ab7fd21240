"""Packing and matmuls, against NumPy and the gguf package's decoders."""

import gguf
import numpy as np
import pytest

from tandem.backends.cpu import packing
from tandem.backends.cpu.device import native
from tandem.checkpoints import types
from tests.backends.cpu.builders import (
    FLOATS,
    TYPES,
    ArrayTensor,
    block_inputs,
    buffer_of,
    ints,
    multiply,
    pack,
    random_tensor,
    run_on_rows,
)

SAMPLING = native.Sampling(0, 0, 1, 0, 1, 0, 0, [], (0, 0))


def awkward_width(dtype):
    """Past one slice of the float kernel and one group of 8 blocks, and no multiple of either."""
    return {1: 301, 32: 352, 256: 512}[block_inputs(dtype)]


def activations(rows, width, seed=1):
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def exactly_representable(rows, width):
    """Neither rounding to bfloat16 nor to int8 blocks changes these."""
    rng = np.random.default_rng(2)
    x = rng.integers(-42, 43, (rows, width)).astype(np.float32)
    x[:, ::32] = 127
    x[:, 1::32] = -np.abs(x[:, 1::32])  # A pair's sum is bounded too.
    scales = 2.0 ** rng.integers(-9, -5, (rows, width // 32 + 1))
    return x * scales.repeat(32, axis=1)[:, :width].astype(np.float32)


def unpack(cpu, matrix, inputs, scale=1):
    rows, out = (
        native.Rows(1, matrix.outputs, matrix.outputs),
        native.Buffer(matrix.outputs, inputs),
    )
    rows.join(0, np.arange(matrix.outputs, dtype=np.int32), 1, SAMPLING)
    program = native.Program(cpu)
    program.embed(matrix, out, scale)
    program.run_batch(rows, ints(0), ints(0), ints(matrix.outputs))
    return out.array()


@pytest.mark.parametrize("dtype", TYPES)
def test_packing_keeps_every_weight(cpu, dtype):
    tensor = random_tensor(dtype, 77, awkward_width(dtype))
    unpacked = unpack(cpu, pack(cpu, tensor), tensor.shape[1])
    tolerance = 0 if dtype in FLOATS else 1e-7
    np.testing.assert_allclose(unpacked, tensor.floats().astype(np.float32), 0, tolerance)


@pytest.mark.parametrize("dtype", TYPES)
def test_packing_adds_little(dtype):
    most = 1.06 if dtype == "Q3_K" else 1.03  # Its six-bit scales take a byte each.
    tensor = random_tensor(dtype, 64, 512)
    assert pack(native.Device("plain", 1), tensor).bytes <= most * tensor.values.nbytes


@pytest.mark.parametrize("rows", [1, 2, 5, 17, 150])
@pytest.mark.parametrize("dtype", TYPES)
def test_matmul_with_bias(cpu, dtype, rows):
    tensor = random_tensor(dtype, 77, awkward_width(dtype))
    x, bias = exactly_representable(rows, tensor.shape[1]), activations(1, 77)[0]
    expected = x @ tensor.floats().astype(np.float64).T + bias
    np.testing.assert_allclose(multiply(cpu, x, pack(cpu, tensor, bias)), expected, 0, 2e-5)


@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_of_activations_is_small(cpu, instruction_set, dtype):
    tensor, x = random_tensor(dtype, 64, 512), activations(9, 512)
    expected = x @ tensor.floats().astype(np.float64).T
    error = (multiply(cpu, x, pack(cpu, tensor)) - expected).std() / expected.std()
    rounds_to_bf16 = dtype == "BF16" and instruction_set in ("bf16", "amx")
    assert error < (7e-3 if dtype not in FLOATS else 2e-3 if rounds_to_bf16 else 1e-6)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_row_has_the_same_bits_in_any_batch(cpu, dtype):
    tensor = random_tensor(dtype, 40, awkward_width(dtype))
    matrix, x = pack(cpu, tensor), activations(270, tensor.shape[1])
    together = multiply(cpu, x, matrix)
    for rows in [*range(1, 35), 47, 128, 129]:
        np.testing.assert_array_equal(multiply(cpu, x[-rows:], matrix), together[-rows:])


def as_integers(cpu, weights, bias=None):
    bias = np.empty(0, np.float32) if bias is None else bias
    return packing.pack(cpu, types.ArrayTensor("t", weights), "I16", bias)


@pytest.mark.parametrize("width", [5, 256, 301, 1000])
def test_int16_rounds_no_worse_than_float16_and_alike_in_any_batch(cpu, width):
    weights, x, [bias] = activations(77, width, 3), activations(270, width), activations(1, 77)
    x *= np.float32(10.0) ** np.arange(-9, 9, 1 / 15, dtype=np.float32)[:, None]
    together = multiply(cpu, x, matrix := as_integers(cpu, weights))
    exact = x.astype(float) @ weights.T
    halves = activations(270, width).astype("f2").astype(float) @ weights.astype("f2").T
    error_of_halves = (halves - activations(270, width) @ weights.T).std() / halves.std()
    assert ((together - exact) / exact.std(1, keepdims=True)).std() < error_of_halves
    for rows in [*range(1, 20), 129]:
        np.testing.assert_array_equal(multiply(cpu, x[-rows:], matrix), together[-rows:])
    np.testing.assert_array_equal(multiply(cpu, 0 * x[:1], as_integers(cpu, weights, bias)), [bias])


def test_int16_cannot_overflow_and_hides_nothing_that_is_not_finite(cpu):
    worst = np.float32([np.ones(600), -np.ones(600), np.eye(600)[7], -np.eye(600)[7]])
    found = multiply(cpu, worst, as_integers(cpu, worst))
    np.testing.assert_allclose(found, worst @ worst.T, 1e-3)
    for bad in np.nan, np.inf:
        damaged = worst.copy()
        damaged[1, 300] = bad
        found = multiply(cpu, damaged, as_integers(cpu, damaged))
        np.testing.assert_array_equal(np.isfinite(found), np.outer(*[[1, 0, 1, 1]] * 2))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("dtype", ["Q8_0", "Q4_0", "Q5_0", "Q3_K", "Q6_K", "IQ4_NL", "MXFP4"])
def test_extreme_integers_do_not_saturate(cpu, dtype, byte, sign):
    tensor = random_tensor(dtype, 32, 256)
    blocks = tensor.values.reshape(32 * 256 // block_inputs(dtype), -1)
    weights = {"Q3_K": np.s_[:96], "Q6_K": np.s_[:192], "MXFP4": np.s_[1:]}
    blocks[:, weights.get(dtype, np.s_[2:])] = byte
    x = np.ones((60, 256), np.float32)
    x[20:] = np.random.default_rng(0).uniform(0.5, 1, (40, 256))
    x[40:] *= np.arange(256) % 2
    got, expected = multiply(cpu, sign * x, pack(cpu, tensor)), sign * x @ tensor.floats().T
    assert (np.abs(got - expected) <= 0.005 * x @ np.abs(tensor.floats()).T).all()


@pytest.mark.parametrize(("gate_type", "up_type"), [("F16", "F16"), ("Q4_K", "BF16")])
def test_swiglu_added_to_a_residual(cpu, gate_type, up_type):
    gate, up = random_tensor(gate_type, 50, 256, 1), random_tensor(up_type, 50, 256, 2)
    x, residual = exactly_representable(7, 256), activations(7, 50)
    x[0] *= 256  # Far enough for the exponential to overflow.
    g, u = (x @ tensor.floats().astype(np.float64).T for tensor in (gate, up))
    expected = residual + g * (1 + np.tanh(g / 2)) / 2 * u
    got = multiply(cpu, x, pack(cpu, up), pack(cpu, gate), onto=residual)
    np.testing.assert_allclose(got, expected, 2e-4, 1e-5)


def test_sum_in_place(cpu):
    a, b = activations(6, 37), activations(6, 37, 2)
    out, program = buffer_of(a), native.Program(cpu)
    program.add(out, buffer_of(b), out)
    assert program.run_batch(native.Rows(1, 6, 1), ints(0), ints(0), ints(6)) == 6
    np.testing.assert_array_equal(out.array(), a + b)


def test_constant_factors(cpu):
    tensor, x, residual = random_tensor("F32", 50, 70), activations(3, 70), activations(3, 50)
    matrix, out, program = pack(cpu, tensor), buffer_of(residual), native.Program(cpu)
    np.testing.assert_array_equal(unpack(cpu, matrix, 70, 12), 12 * tensor.values)
    program.matmul(buffer_of(x), [native.Matmul(matrix, None, out)], True, 0.22)
    run_on_rows(program, 3)
    np.testing.assert_allclose(out.array(), residual + 0.22 * x @ tensor.values.T, 0, 1e-6)


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("packed", ["Q8_0", "Q4_0"])
def test_quantizing_at_load_equals_the_gguf_package(stored, packed):
    cpu, kind = native.Device("plain", 2), gguf.GGMLQuantizationType[packed]
    tensor = random_tensor(stored, 40, 100)
    tensor.values[3] = 0
    padded = np.pad(tensor.values.astype(np.float32), [(0, 0), (0, 28)])
    expected = gguf.dequantize(gguf.quantize(padded, kind), kind)[:, :100]
    np.testing.assert_array_equal(unpack(cpu, pack(cpu, tensor, packed=packed), 100), expected)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_every_16_bit_value_widens_exactly(cpu, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(FLOATS[dtype]).reshape(256, 256)
    unpacked = unpack(cpu, pack(cpu, ArrayTensor(values, dtype, values.shape)), 256)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(unpacked, values.astype(np.float32))


@pytest.mark.parametrize("dtype", ["BF16", "Q8_0"])
def test_a_row_of_nan_or_zeros_harms_no_other(cpu, dtype):
    matrix, x = pack(cpu, random_tensor(dtype, 32, 64)), activations(20, 64)
    clean = multiply(cpu, x, matrix)
    x[1], x[2], x[3] = np.nan, np.finfo(np.float32).max, 0
    dirty = multiply(cpu, x, matrix)
    np.testing.assert_array_equal(np.delete(dirty, [1, 2, 3], 0), np.delete(clean, [1, 2, 3], 0))
    assert not dirty[3].any()


@pytest.mark.parametrize("width", [1, 30, 64, 961])
def test_rms_norm(cpu, width):
    x, weight, out = activations(6, width), activations(1, width, 3)[0], native.Buffer(6, width)
    program = native.Program(cpu)
    program.normalise(buffer_of(x), weight, 1e-2, out)
    run_on_rows(program, 6)
    expected = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-2) * weight
    np.testing.assert_allclose(out.array(), expected, 1e-5)
