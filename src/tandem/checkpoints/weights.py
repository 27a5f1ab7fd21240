"""Tensors that lie in mapped files, and finding them by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tandem.checkpoints.files import MappedFile
from tandem.checkpoints.types import Tensor
from tandem.errors import CheckpointError

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def as_floats(raw: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in ("F16", "F32"):
        return raw.view(np.float16 if dtype == "F16" else np.float32)
    # Imported this late because it takes a second, and the CPU backend can do without it.
    import ml_dtypes

    return raw.view({"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}[dtype])


@dataclass(eq=False)
class MappedTensor(Tensor):
    file: MappedFile
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int

    def check_type(self) -> None:
        """Asked only of the tensors that a model uses: a file may hold others of any type."""
        if self.dtype not in FLOAT_BYTES:
            raise self.file.error(
                f"tensor {self.name} has type {self.dtype}; use BF16, F16, F32 or F8_E4M3"
            )

    def raw(self) -> np.ndarray:
        values = self.file.view(self.offset, self.size).reshape(*self.shape[:-1], -1)
        return values.copy() if self.offset % FLOAT_BYTES.get(self.dtype, 1) else values

    def read(self) -> np.ndarray:
        return as_floats(self.raw(), self.dtype).reshape(self.shape)

    def release(self) -> None:
        self.file.release(self.offset, self.size)


class StoredWeights:
    """A tied head is the very object that the embedding is."""

    def __init__(
        self,
        tensors: Mapping[str, MappedTensor],
        source: object,
        tied_head: bool,
        stored_name: Callable[[str], str] = str,
    ) -> None:
        self._tensors = dict(tensors)
        self._source = source
        self._stored_name = stored_name
        names = stored_name(EMBEDDING), stored_name(HEAD)
        embedding, head = map(tensors.get, names)
        # Writers keep either name, or both. Like transformers, trust two unlike tensors over the
        # config: fine-tuning often unties them and leaves the flag.
        if tied_head and (kept := embedding or head) and _look_alike(kept, head or kept):
            self._tensors |= dict.fromkeys(names, kept)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name = self._stored_name(name)
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self._source}: tensor {name} is missing")
        tensor.check_type()
        if tensor.shape != shape:
            raise tensor.file.error(
                f"tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return tensor


def _look_alike(a: MappedTensor, b: MappedTensor) -> bool:
    if a is b:
        return True
    if (a.shape, a.dtype, a.size) != (b.shape, b.dtype, b.size):
        return False
    piece = 1 << 24
    for start in range(0, a.size, piece):
        size = min(piece, a.size - start)
        left, right = (t.file.view(t.offset + start, size) for t in (a, b))
        same = np.array_equal(left, right)
        b.file.release(b.offset + start, size)
        if not same:
            return False
    return True
