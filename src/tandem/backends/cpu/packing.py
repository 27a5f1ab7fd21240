"""From a checkpoint's tensors to the native kernels' matrices."""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from tandem.backends.capabilities import CPU
from tandem.backends.cpu.device import native
from tandem.backends.weight_types import CPU_BLOCK_TYPES, cpu_format
from tandem.checkpoints.quantized import BLOCK, FACTOR_GROUP, Quantized, repeat
from tandem.checkpoints.types import Tensor
from tandem.checkpoints.weights import FLOAT_BYTES
from tandem.graph.graph import Graph
from tandem.graph.nodes import Experts, Matrix, Node
from tandem.host import usable_cores
from tandem.options import EngineOptions

_UNPACKED_AT_ONCE = 1 << 21
"""Weights, few enough to stay in a core's cache."""


class PackedWeights:
    def __init__(
        self,
        device: Any,
        graphs: Sequence[Graph],
        options: EngineOptions,
        as_integers: Collection[str] = (),
    ) -> None:
        """Matrices of the types `as_integers` are held as I16."""
        biases = self._biases(node for graph in graphs for node in graph.nodes)
        types = {
            tensor: CPU.packed_type(tensor, role, options)
            for graph in graphs
            for tensor, role in graph.weights.items()
            if role != "vector"
        }
        for tensor, role in (item for graph in graphs for item in graph.weights.items()):
            if role == "matrix" and types[tensor] in as_integers:
                types[tensor] = "I16"
        self._matrices = {
            tensor: pack(device, tensor, packed, biases.get(tensor, self.vector(None)))
            for tensor, packed in types.items()
        }

    def matrix(self, weight: Tensor) -> Any:
        """With its bias, if it has one."""
        return self._matrices[weight]

    @staticmethod
    def vector(tensor: Tensor | None) -> np.ndarray:
        """float32, and empty for None."""
        if tensor is None:
            return np.empty(0, np.float32)
        values = _converted(tensor, "F32").reshape(tensor.shape).copy()
        tensor.release()
        return values

    def floats(self, tensor: Tensor | None) -> list[float]:
        return self.vector(tensor).tolist()

    def _biases(self, nodes: Iterable[Node]) -> dict[Tensor, np.ndarray]:
        """By the matrix that each belongs to."""
        biases = {}
        for node in nodes:
            for each in vars(node).values():
                if isinstance(each, Matrix):
                    biases[each.weight] = self.vector(each.bias)
            if isinstance(node, Experts):
                biases[node.routing.router] = self.vector(node.routing.bias)
                for stack, rows in zip((node.gate, node.up, node.down), node.biases, strict=False):
                    biases.update(zip(stack, self.vector(rows), strict=True))
        return biases


def pack(device: Any, tensor: Tensor, packed: str, bias: np.ndarray) -> Any:
    return read_for_packing(tensor, packed)(device, bias)


def read_for_packing(tensor: Tensor, packed: str) -> Callable[[Any, np.ndarray], Any]:
    """Any thread may read. What it returns takes the device's next memory, and a bias.

    The native code quantizes. Conversions to a float type are made here.
    """
    stored = packed if packed in FLOAT_BYTES else tensor.dtype
    words: dict[str, Any] = {}
    if packed == "I16":
        stored, values, words = packed, _integer_rows(tensor), {"word_inputs": native.MAX_SLICE}
    elif packed not in FLOAT_BYTES and tensor.format and stored not in CPU_BLOCK_TYPES:
        stored, (values, words) = packed, _native_rows(tensor, packed)
    else:
        values = tensor.raw() if stored == tensor.dtype else _converted(tensor, stored)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)

    def finish(device: Any, bias: np.ndarray) -> Any:
        matrix = native.Matrix(device, stored, packed, *tensor.shape, data, bias, **words)
        if tensor.order is not None and packed not in FLOAT_BYTES:
            matrix.order = tensor.order.tolist()
        tensor.release()
        return matrix

    return finish


def _native_rows(tensor: Tensor, packed: str) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows that `csrc/matrix.h` asks for, and its other arguments."""
    assert tensor.format
    kind, step = cpu_format(tensor.format), -(-_UNPACKED_AT_ONCE // tensor.shape[1])

    def piece(first: int) -> np.ndarray:
        q = tensor.unpack(rows=slice(first, first + step))
        q = replace(q, format=kind, scales=repeat(q.scales, q.format.group // kind.group))
        return _mxfp4_blocks(q) if packed == "MXFP4" else _with_words(q)

    with ThreadPoolExecutor(usable_cores()) as pool:
        rows = np.vstack(list(pool.map(piece, range(0, tensor.shape[0], step))))
    levels = kind.levels if packed.startswith("LEVELS") else ()
    word_inputs = FACTOR_GROUP if kind.factors else kind.group
    return rows, {"word_inputs": word_inputs, "levels": (*levels, *[0] * 16)[:16]}


def _integer_rows(tensor: Tensor) -> np.ndarray:
    """See `csrc/kernels/int16_matmul.h`."""
    (outputs, inputs), values = tensor.shape, _converted(tensor, "F32").reshape(tensor.shape)
    size = native.MAX_SLICE
    slices = _padded(values, -(-inputs // size) * size).reshape(outputs, -1, size)
    scales = np.sqrt(np.einsum("ijk,ijk->ij", slices, slices)) / np.float32(native.INT_NORM)
    with np.errstate(all="ignore"):  # A scale that is not finite carries that to the results.
        codes = np.rint(slices * np.where(scales > 1e-19, 1 / scales, 0)[..., None]).astype("i2")
    codes = codes.reshape(outputs, -1)[:, : -(-inputs // BLOCK) * BLOCK]
    return np.hstack([codes, scales.view("i2")])


def _mxfp4_blocks(q: Quantized) -> np.ndarray:
    """As GGUF has them."""
    halves = q.codes.reshape(-1, 2, BLOCK // 2)
    return np.hstack([q.packed_scales().reshape(-1, 1), halves[:, 0] | halves[:, 1] * 16])


def _with_words(q: Quantized) -> np.ndarray:
    blocks = -(-q.codes.shape[1] // BLOCK)
    codes = _padded(q.codes, blocks * BLOCK)
    if q.format.factors:
        return np.hstack([codes, _padded(q.packed_scales(), 2 * blocks), q.packed_factors()])
    return np.hstack([codes, q.packed_scales()])


def _padded(rows: np.ndarray, width: int) -> np.ndarray:
    return rows if rows.shape[1] == width else np.pad(rows, ((0, 0), (0, width - rows.shape[1])))


def _converted(tensor: Tensor, dtype: str) -> np.ndarray:
    if (tensor.dtype, dtype) == ("BF16", "F32"):  # Spares the second that importing BF16 takes.
        return (tensor.raw().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "BF16":
        import ml_dtypes

        return tensor.floats().astype(ml_dtypes.bfloat16)
    return tensor.floats().astype(np.float16 if dtype == "F16" else np.float32, copy=False)
