"""A GGUF file's tensors, under transformers' names and in transformers' row order."""

import math
import re
from dataclasses import dataclass

import gguf
import numpy as np

from tandem.checkpoints.files import brief
from tandem.checkpoints.gguf.header import Header, TensorEntry
from tandem.checkpoints.types import ModelConfig
from tandem.checkpoints.weights import FLOAT_BYTES, MappedTensor, StoredWeights

ROPE_DIVISORS = "rope_freqs.weight"
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_KNOWN = re.compile(
    rf"({'|'.join(_NAMES.values())}|rope_freqs)\.weight"
    rf"|blk\.\d+\.({'|'.join(_LAYER_NAMES.values())})\.(weight|bias)"
)


@dataclass(eq=False)
class GgufTensor(MappedTensor):
    interleaved_head: int | None = None
    """The head size, if each head's rotary pairs are stored as neighbouring rows."""

    def check_type(self) -> None:
        if self.dtype in FLOAT_BYTES:
            return
        kind = gguf.GGMLQuantizationType[self.dtype]
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise self.file.error(
                f"tensor {self.name} has type {self.dtype}, which cannot be decoded"
            ) from None

    def raw(self) -> np.ndarray:
        stored = super().raw()
        if self.interleaved_head is None:
            return stored
        pairs = stored.reshape(-1, self.interleaved_head // 2, 2, self.size // self.shape[0])
        return pairs.swapaxes(1, 2).reshape(stored.shape)

    def read(self) -> np.ndarray:
        return super().read() if self.dtype in FLOAT_BYTES else self.raw()

    def floats(self) -> np.ndarray:
        if self.dtype in FLOAT_BYTES:
            return self.read()
        return gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.dtype])


def read_tensors(headers: list[Header]) -> dict[str, GgufTensor]:
    tensors: dict[str, GgufTensor] = {}
    for header in headers:
        for entry in header.tensors:
            if entry.name in tensors:
                raise header.file.error(f"tensor {brief(entry.name)} appears twice")
            tensors[entry.name] = _locate(header, entry)
    return tensors


def gguf_weights(
    tensors: dict[str, GgufTensor], config: ModelConfig, interleaved: bool, source: object
) -> StoredWeights:
    for name, tensor in tensors.items():
        # It would belong to a variant of the architecture, whose answers we would get wrong.
        if not _KNOWN.fullmatch(name):
            raise tensor.file.error(f"tensor {brief(name)} has no place in a supported model")
        if interleaved and (".attn_q." in name or ".attn_k." in name):
            tensor.interleaved_head = config.head_dim
    return StoredWeights(tensors, source, config.tied_head, _stored_name)


def _stored_name(name: str) -> str:
    stem, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
        return f"blk.{layer[1]}.{_LAYER_NAMES[layer[2]]}.{kind}"
    return f"{_NAMES[stem]}.{kind}"


def _locate(header: Header, entry: TensorEntry) -> GgufTensor:
    file, what = header.file, f"tensor {brief(entry.name)}"
    try:
        kind = gguf.GGMLQuantizationType(entry.type_code)
    except ValueError:
        raise file.error(f"{what} has the unknown type {entry.type_code}") from None
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not entry.shape or 0 in entry.shape or entry.shape[-1] % block_values:
        raise file.error(f"{what} has shape {list(entry.shape)}, which {kind.name} cannot hold")
    if len(entry.shape) == 1 and block_values > 1:
        raise file.error(f"{what} is a vector of type {kind.name}; only matrices may be quantized")
    size = math.prod(entry.shape) // block_values * block_bytes
    offset = header.data_start + entry.offset
    file.require(offset + size, what)
    return GgufTensor(file, entry.name, entry.shape, kind.name, offset, size)
