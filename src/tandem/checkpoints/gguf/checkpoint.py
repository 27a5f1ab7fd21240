"""One GGUF file, or the parts of a split one, as a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from tandem.checkpoints.base import Checkpoint
from tandem.checkpoints.files import MappedFile
from tandem.checkpoints.gguf.config import model_config, sampling_defaults, stored_architecture
from tandem.checkpoints.gguf.header import read_header
from tandem.checkpoints.gguf.locate import part_names
from tandem.checkpoints.gguf.tensors import ROPE_DIVISORS, gguf_weights, read_tensors
from tandem.checkpoints.gguf.vocabulary import Vocabulary
from tandem.checkpoints.types import Weights

_TEMPLATE_KEYS = {
    "chat_template.jinja": "tokenizer.chat_template",
    "additional_chat_templates/tool_use.jinja": "tokenizer.chat_template.tool_use",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, dummy: bool) -> None:
        headers = [read_header(MappedFile(path.with_name(name))) for name in part_names(path.name)]
        self._metadata = metadata = headers[0].metadata
        parts = metadata.integer("split.count", 99_999, 1, least=0) or 1
        if parts != len(headers):
            raise metadata.error(
                f"the model has {parts} parts, which must keep names like "
                f"NAME-00001-of-{parts:05}.gguf"
            )
        # llama.cpp rotates neighbouring dimensions in this architecture, and halves in the others.
        self._interleaved = stored_architecture(metadata) == "llama"
        self._tensors = read_tensors(headers)
        has_tokens = "tokenizer.ggml.tokens" in metadata.values
        self._vocabulary = Vocabulary(metadata) if has_tokens else None
        super().__init__(path.parent, dummy)
        if ROPE_DIVISORS in self._tensors:
            self._divide_frequencies()

    def read_text(self, name: str) -> str | None:
        metadata, vocabulary = self._metadata, self._vocabulary
        match name:
            case "config.json":
                return json.dumps(model_config(metadata, self._tensors))
            case "generation_config.json":
                endings = vocabulary.ending_ids() if vocabulary else []
                return json.dumps(sampling_defaults(metadata) | {"eos_token_id": endings})
            case "tokenizer.json" if vocabulary:
                return json.dumps(vocabulary.tokenizer(), ensure_ascii=False)
            case "tokenizer_config.json" if vocabulary:
                return json.dumps(vocabulary.tokenizer_config())
            case _ if name in _TEMPLATE_KEYS:
                return metadata.text(_TEMPLATE_KEYS[name], "") or None
        return None

    def describe(self, name: str) -> str:
        return f"{self._metadata.source} (its {name.partition('.')[0].replace('_', ' ')})"

    def _stored_weights(self) -> Weights:
        return gguf_weights(self._tensors, self.config, self._interleaved, self._metadata.source)

    def _divide_frequencies(self) -> None:
        """Llama 3's RoPE scaling is stored as a tensor, not as parameters."""
        tensor, rope = self._tensors[ROPE_DIVISORS], self.config.rope
        fits = tensor.dtype == "F32" and tensor.shape == rope.inverse_frequencies.shape
        if not fits or not np.all(tensor.read() > 1e-6):
            raise tensor.file.error(f"{ROPE_DIVISORS} must hold a positive F32 per rotary pair")
        rope = replace(rope, inverse_frequencies=rope.inverse_frequencies / tensor.read())
        self.config = replace(self.config, rope=rope)
