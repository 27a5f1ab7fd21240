"""From a model's name to its config, its tokenizer's files and, when asked, its weights."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tandem.checkpoints import files, safetensors
from tandem.checkpoints.config import read_config
from tandem.checkpoints.dummy import DummyWeights
from tandem.checkpoints.fields import Fields
from tandem.checkpoints.hub import Repository, is_repository_name
from tandem.checkpoints.types import Weights
from tandem.errors import CheckpointError, OptionError

_LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    safetensors.INDEX,
)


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


class _FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, dummy: bool, repository: Repository | None = None) -> None:
        if not (folder / "config.json").exists():
            raise CheckpointError(f"{folder}: there is no config.json")
        self._repository = repository
        super().__init__(folder, dummy)

    def read_text(self, name: str) -> str | None:
        return files.read_text(self.folder / name)

    def describe(self, name: str) -> str:
        return str(self.folder / name)

    def _stored_weights(self) -> Weights:
        if self._repository and (missing := _missing_weights(self.folder)):
            self._repository.fetch(missing, commit=self.folder.name)
        return safetensors.open_safetensors(self.folder, self.config.tied_head)


def open_checkpoint(
    model: str, revision: str | None = None, load_format: str = "auto"
) -> Checkpoint:
    """`model` is a folder or a name on the hub. No weights are read or downloaded yet."""
    if load_format not in _LOAD_FORMATS:
        raise OptionError(f"unknown load_format {load_format!r}: use {', '.join(_LOAD_FORMATS)}")
    dummy = load_format == "dummy"
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _FolderCheckpoint(path, dummy)
    if path.is_file():
        raise CheckpointError(f"{path}: give the model's folder, not one of its files")
    if not is_repository_name(model):
        raise CheckpointError(f"{model!r}: no such folder or file, and not a name on the hub")
    repository = Repository(model, revision)
    return _FolderCheckpoint(_snapshot(repository), dummy, repository)


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in safetensors.weight_files(folder) if not (folder / name).exists()]


def _snapshot(repository: Repository) -> Path:
    """A whole copy is used as it is, so that a downloaded model never waits for the network."""
    folder = repository.cached()
    essential = ("config.json", "tokenizer.json", "tokenizer_config.json")
    if folder and all((folder / name).exists() for name in essential):  # noqa: SIM102
        if not _missing_weights(folder):
            return folder
    try:
        return repository.fetch(_SMALL_FILES)
    except CheckpointError:
        if folder and (folder / "config.json").exists():
            return folder
        raise
