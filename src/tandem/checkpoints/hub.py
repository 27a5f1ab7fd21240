"""A repository on the Hugging Face hub, and its copy in the hub's usual cache."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tandem.errors import CheckpointError

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repository_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision or "main"

    def cached(self) -> Path | None:
        """The folder of whatever was downloaded before, found without the network."""
        # The client library's own look-up would add its HTTP stack to every start-up.
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"
        reference = root / "refs" / self.revision
        commit = reference.read_text().strip() if reference.is_file() else self.revision
        folder = root / "snapshots" / commit
        return folder if _COMMIT.fullmatch(commit) and folder.is_dir() else None

    def list_files(self) -> list[str]:
        from huggingface_hub import HfApi

        with self._explained():
            info = HfApi().model_info(self.name, revision=self.revision, timeout=10)
        return [sibling.rfilename for sibling in info.siblings or ()]

    def fetch(self, names: Sequence[str], commit: str | None = None) -> Path:
        """Downloads with a progress bar. A `commit` keeps later files in step with earlier ones."""
        from huggingface_hub import snapshot_download

        log.info("Downloading from %s: %s", self.name, ", ".join(names))
        with self._explained():
            patterns = [glob.escape(name) for name in names]
            revision = commit or self.revision
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=patterns))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            cause = "the model is gated: accept its terms on the hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"the hub has no revision {self.revision!r} of it"
        except errors.RepositoryNotFoundError:
            cause = "no such folder, file or model on the hub (a private model needs HF_TOKEN)"
        # The client lets its HTTP library's errors through, and that library varies by version.
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            cause = f"it is not on this machine, and downloading it failed: {reason}"
        else:
            return
        raise CheckpointError(f"{self.name}: {cause}") from None
