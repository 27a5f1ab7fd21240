"""Which files make up a GGUF model, on disk and on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from tandem.checkpoints.hub import Repository
from tandem.errors import CheckpointError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def part_names(name: str) -> list[str]:
    """From any part of a split model to all of them, in order."""
    part = _PART.search(name)
    if not part or not int(part[1]):
        return [name]
    stem, count = name[: part.start()], int(part[1])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def fetch_gguf(repository: Repository, tag: str) -> Path:
    """The first part of the model whose type, or whose file name, is `tag`."""
    if folder := repository.cached():
        local = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]
        parts = _choose(local, tag)
        if parts and all(part in local for part in parts):
            return folder / parts[0]
    listed = [name for name in repository.list_files() if name.endswith(".gguf")]
    if parts := _choose(listed, tag):
        return repository.fetch(parts) / parts[0]
    offered = sorted({re.split(r"[-./]", _stem(name))[-1] for name in listed})
    raise CheckpointError(
        f"{repository.name}: no GGUF file matches {tag!r}; it has {', '.join(offered) or 'none'}"
    )


def _stem(name: str) -> str:
    return _PART.sub("", name).removesuffix(".gguf")


def _choose(names: Iterable[str], tag: str) -> list[str]:
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(tag))}$", re.IGNORECASE)
    # An mmproj file is a vision tower. Of the rest, the shortest name is the plainest variant.
    found = [name for name in names if ending.search(_stem(name)) and "mmproj" not in name.lower()]
    return part_names(min(found, key=lambda name: (len(name), name))) if found else []
