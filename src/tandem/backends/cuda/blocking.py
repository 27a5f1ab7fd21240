"""The sizes of attention's blocks, by the head size and the GPU."""

from dataclasses import dataclass, replace
from typing import Any

import triton

from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.pool import Pool
from tandem.graph import nodes
from tandem.messages import PAGE_SIZE

_GLUON_IS_KNOWN = triton.__version__.startswith("3.6.")
"""Gluon changes from release to release, so any other Triton takes the plain kernel."""


@dataclass(frozen=True)
class Blocking:
    rows: int
    tile: int
    warps: int
    stages: int
    registers: int | None = None
    per_processor: int = 1
    """How many such blocks run side by side."""
    kernel: Any = None
    """In place of the plain one."""
    source: Any = None
    """Describes the cache to that kernel."""


LARGE_HEADS = {
    "hopper": {256: Blocking(128, 64, 8, 3), 512: Blocking(64, 32, 8, 3)},
    "other": {256: Blocking(64, 16, 4, 3, per_processor=2), 512: Blocking(32, 16, 8, 3)},
    # The tile and the instructions of a narrow item, for its bits.
    "exact": {256: Blocking(32, 32, 8, 3), 512: Blocking(16, 32, 8, 3)},
}
"""For wide items: the largest that fit, and whose loops do not spill. `benchmarks/cuda_hybrids.py`
times others."""


@dataclass(frozen=True)
class Blockings:
    narrow: Blocking
    wide: Blocking
    split: Blocking
    """For wide items that are parts of a context."""

    @classmethod
    def of(cls, gpu: Gpu, node: nodes.Attention, exact: bool, pool: Pool) -> "Blockings":
        spec, dims = node.spec, padded_dims(node.spec.head_dim)
        fp8 = pool.kv_dtype == "fp8"
        least_rows = triton.next_power_of_2(spec.heads // spec.kv_heads)
        # The page table is read a few stages ahead of the pages, so 5 stages buffer two tiles.
        stages = 5 if gpu.hopper else 3
        # FP8 gives the same bits only among tiles of 64 rows and up; see `matmuls.py`.
        narrow = Blocking(max(64 if exact and fp8 else 16, least_rows), 64, 4, stages)
        wide = Blocking(max(64, least_rows), 64, 4, stages, per_processor=2)
        split = None
        if dims > 128:
            narrow = Blocking(max(16, least_rows), 32, dims // 64, stages)
            wide = LARGE_HEADS["exact" if exact else "hopper" if gpu.hopper else "other"][dims]
            wide = replace(wide, rows=max(wide.rows, least_rows))
        elif dims <= 64 and gpu.hopper:  # Few enough registers for two blocks a processor.
            wide = Blocking(max(128, least_rows), 64, 8, stages, registers=128, per_processor=2)
            split = Blocking(max(64, least_rows), 128, 4, stages, per_processor=2)
        elif gpu.hopper and not exact:  # The exact form would spill.
            wide, split = Blocking(256, 64, 16, stages), Blocking(128, 128, 8, 3)
        split = split or wide
        odd_gap = pool.gap(node) % (2 * PAGE_SIZE * spec.head_dim)
        plain = exact or fp8 or spec.softcap or node.sinks or node.skips_first or odd_gap
        if spec.head_dim == 128 and gpu.hopper and _GLUON_IS_KNOWN and not plain:
            from tandem.backends.cuda.kernels import prompt_attention as own

            wide = Blocking(own.ROWS.value, own.TILE.value, 4, 1, registers=168)
            split = wide = replace(wide, kernel=own.prompt_attention_kernel, source=own.bulk_source)
        return cls(narrow, wide, split)


def padded_dims(head_dim: int) -> int:
    return max(16, triton.next_power_of_2(head_dim))
