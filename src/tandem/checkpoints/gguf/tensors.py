"""A GGUF file's tensors."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tandem.checkpoints.files import brief
from tandem.checkpoints.gguf.blocks import TYPES, unpack_blocks
from tandem.checkpoints.gguf.codes import TENSOR_TYPES
from tandem.checkpoints.gguf.header import Header, TensorEntry
from tandem.checkpoints.packed import PackedTensor
from tandem.checkpoints.quantized import ALL, NVFP4, Fields, Format, Load, Quantized, Rows, library
from tandem.checkpoints.schemes import Kind
from tandem.checkpoints.types import Tensor
from tandem.checkpoints.weights import MappedTensor


class GgufTensor(MappedTensor):
    @property
    def format(self) -> Format | None:  # type: ignore[override]
        return TYPES[self.dtype][0] if self.dtype in TYPES else None

    def unpack(self, load: Load = np.asarray, rows: Rows = ALL) -> Quantized:
        return unpack_blocks(load(self.raw()[rows]), self.dtype)

    def unpack_with(self, others: Sequence[Tensor], load: Load) -> Quantized:
        if any(other.dtype != self.dtype for other in others):
            return super().unpack_with(others, load)
        rows = [load(tensor.raw()) for tensor in (self, *others)]
        return unpack_blocks(library(rows[0]).concatenate(rows), self.dtype)


def read_tensors(headers: list[Header]) -> dict[str, GgufTensor]:
    tensors: dict[str, GgufTensor] = {}
    for header in headers:
        for entry in header.tensors:
            if entry.name in tensors:
                raise header.file.error(f"tensor {brief(entry.name)} appears twice")
            tensors[entry.name] = _locate(header, entry)
    return tensors


def join_scales(stored: Mapping[str, GgufTensor], architecture: object) -> dict[str, MappedTensor]:
    """NVFP4's scale for a whole matrix, or for each expert, is a tensor of its own, unless it is 1.

    Gemma 4 has one for its experts' results in every type, and applies that itself.
    """
    tensors: dict[str, MappedTensor] = dict(stored)
    for name, codes in ((name, t) for name, t in stored.items() if t.dtype == "NVFP4"):
        parts: dict[str, MappedTensor] = {"codes": codes}
        other = f"{name.removesuffix('.weight')}.scale"
        if other in tensors and not (architecture == "gemma4" and "ffn_down_exps" in name):
            parts["factor"] = factor = tensors.pop(other)
            if (factor.dtype, factor.shape) != ("F32", shape := codes.shape[:-2] or (1,)):
                raise factor.file.error(
                    f"tensor {brief(other)} is {factor.dtype} {list(factor.shape)}, "
                    f"but its matrix implies F32 {list(shape)}"
                )
        place = codes.file, name, codes.shape, codes.dtype, codes.offset, codes.size
        tensors[name] = PackedTensor(*place, NVFP4, Kind("float", 4, 1, 16), parts, _read_nvfp4)
    return tensors


def _read_nvfp4(t: PackedTensor, load: Load, rows: Rows) -> Fields:
    q, factor = t.parts["codes"].unpack(load, rows), t.parts.get("factor")
    factors = q.scale_factors * (factor.read().item() if factor else 1)  # type: ignore[operator]
    return {"codes": q.codes, "scales": q.scales, "scale_factors": factors}


def _locate(header: Header, entry: TensorEntry) -> GgufTensor:
    file, what = header.file, f"tensor {brief(entry.name)}"
    if entry.type_code not in TENSOR_TYPES:
        raise file.error(f"{what} has the unknown type {entry.type_code}")
    kind, block_values, block_bytes = TENSOR_TYPES[entry.type_code]
    if not entry.shape or 0 in entry.shape or entry.shape[-1] % block_values:
        raise file.error(f"{what} has shape {list(entry.shape)}, which {kind} cannot hold")
    if len(entry.shape) == 1 and block_values > 1:
        raise file.error(f"{what} is a vector of type {kind}; only matrices may be quantized")
    size = math.prod(entry.shape) // block_values * block_bytes
    offset = header.data_start + entry.offset
    file.require(offset + size, what)
    return GgufTensor(file, entry.name, entry.shape, kind, offset, size)
