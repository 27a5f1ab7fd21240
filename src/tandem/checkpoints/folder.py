"""A checkpoint as transformers saves it: a folder of JSON files and safetensors."""

from pathlib import Path

from tandem.checkpoints import files, safetensors
from tandem.checkpoints.base import Checkpoint
from tandem.checkpoints.hub import Repository
from tandem.checkpoints.types import Weights
from tandem.errors import CheckpointError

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


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, dummy: bool, repository: Repository | None = None) -> None:
        if not (folder / "config.json").exists():
            hint = "; name one of its GGUF files instead" if any(folder.glob("*.gguf")) else ""
            raise CheckpointError(f"{folder}: there is no config.json{hint}")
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


def fetch_folder(repository: Repository) -> Path:
    """Everything but the weights. A whole copy is used as it is, with no wait for the network."""
    folder = repository.cached()
    if folder and _is_whole(folder):
        return folder
    try:
        listed = repository.list_files()
    except CheckpointError:
        if folder and (folder / "config.json").exists():
            return folder
        raise
    if "config.json" not in listed:
        has_gguf = any(name.endswith(".gguf") for name in listed)
        hint = f"; pick a GGUF file, as in {repository.name}:Q4_K_M" if has_gguf else ""
        raise CheckpointError(f"{repository.name}: there is no config.json{hint}")
    return repository.fetch([name for name in _SMALL_FILES if name in listed])


def _is_whole(folder: Path) -> bool:
    essential = ("config.json", "tokenizer.json", "tokenizer_config.json")
    return all((folder / name).exists() for name in essential) and not _missing_weights(folder)


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in safetensors.weight_files(folder) if not (folder / name).exists()]
