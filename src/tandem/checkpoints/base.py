"""What every format of checkpoint offers."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tandem.checkpoints import files
from tandem.checkpoints.config import read_config
from tandem.checkpoints.dummy import DummyWeights
from tandem.checkpoints.fields import Fields
from tandem.checkpoints.types import Weights


class Checkpoint(ABC):
    """Whatever the format, the small files go by the names that transformers gives them."""

    def __init__(self, folder: Path, dummy: bool) -> None:
        self.folder = folder
        self._dummy = dummy
        stored = Fields(self.read_json("config.json"), self.describe("config.json"))
        self.config = read_config(stored)
        self.generation = self.read_json("generation_config.json")
        generation = Fields(self.generation, self.describe("generation_config.json"))
        self.eos_token_ids = self._eos_ids(generation) | self._eos_ids(stored)

    def weights(self) -> Weights:
        """Downloads them if need be."""
        return DummyWeights(self.config.tied_head) if self._dummy else self._stored_weights()

    @abstractmethod
    def read_text(self, name: str) -> str | None:
        """None if the checkpoint has no such file."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the checkpoint has no such file."""
        text = self.read_text(name)
        return {} if text is None else files.parse_object(text, self.describe(name))

    @abstractmethod
    def describe(self, name: str) -> str:
        """What an error about that file should call it."""

    @abstractmethod
    def _stored_weights(self) -> Weights: ...

    def _eos_ids(self, fields: Fields) -> frozenset[int]:
        value = fields.get("eos_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise fields.error(f"eos_token_id must be ids, not {files.brief(value)}")
        # Some configs say "none" with -1, or keep an id from before the vocabulary was cut.
        return frozenset(token for token in ids if 0 <= token < self.config.vocab_size)
