"""Which kernel multiplies how many rows: from measurements where there are any, else by a rule."""

import json
import logging
import math
import re
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import triton

from tandem.backends.cuda.launch import Gpu
from tandem.user_files import Output, cache_folder, in_cache

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
"""Version 2 knew neither packed weights nor inputs in FP8."""
MOST_BANDS = 3
ROW_CLASSES = (
    1,
    8,
    16,
    32,
    48,
    64,
    80,
    96,
    128,
    144,
    160,
    192,
    208,
    224,
    256,
    384,
    512,
    1024,
    2048,
    8192,
)
"""A row count takes the choice of the first class that holds it, or else of the last."""
_PACKED_HEIGHTS = (16, 32, 64, 96, 128, 160, 192, 256)
"""Those between are slower than the next of these."""
_SHIPPED = Path(__file__).with_name("hopper_tiles.json")


@dataclass(frozen=True)
class Tile:
    """Rows, outputs and inputs per block and step; see `kernels/matmul.py`."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    transposed: bool = False
    bulk: bool = False
    """Loads through Hopper's bulk copy engine."""
    early: bool = True
    """Lets the next kernel's blocks take their places at the start, not after the sum. That hides
    more of its launch, but may crowd them onto the processors that had room."""
    splits: int = 1
    """Blocks that share the inputs of one tile."""
    narrow: bool = False
    """Rounds the inputs to FP8, for FP8 weights on FP8 tensor cores."""

    def __post_init__(self) -> None:
        if any(size.bit_count() != 1 for size in (self.n, self.k, self.warps)):
            raise ValueError(f"a tile's outputs, inputs and warps must be powers of 2: {self}")
        if (self.m % 8 and self.m != 1) or not 0 < self.m <= 512 or self.m.bit_count() > MOST_BANDS:
            raise ValueError(f"a tile's rows must be 1 or a sum of a few powers of 2: {self}")
        if self.splits not in range(1, 17):
            raise ValueError(f"a tile's splits must be from 1 to 16: {self}")

    @property
    def in_order(self) -> bool:
        """Whether it sums the inputs in order. A tile of one row splits them among its threads.

        Nor does a narrow tile give the bits of the others.
        """
        return self.splits == 1 and self.m > 1 and not self.narrow

    @property
    def bands(self) -> list[int]:
        return [1 << bit for bit in range(9, -1, -1) if self.m >> bit & 1]

    def span(self, inputs: int) -> int:
        """The inputs of one split. As they are whole steps, fewer splits may cover them all."""
        return triton.cdiv(inputs, self.k * self.splits) * self.k

    @property
    def by_warp_group(self) -> bool:
        """Whether Hopper multiplies it with its four-warp instructions."""
        m = self.bands[-1]
        left, right = (self.n, m) if self.transposed else (m, self.n)
        return left >= 64 and right >= 16 and self.warps >= 4


@dataclass(frozen=True)
class TileChoice:
    tile: Tile
    """The fastest that sums the inputs in order."""
    cublas: bool
    """cuBLAS and a separate epilogue are faster than any tile."""
    split: Tile | None = None
    """A tile that splits or narrows the inputs, if that is the fastest of all."""

    def __post_init__(self) -> None:
        if not self.tile.in_order:
            raise ValueError(f"a choice's first tile must not split its inputs: {self.tile}")


@dataclass(frozen=True)
class MatmulShape:
    epilogue: str
    outputs: int
    inputs: int
    fp8: bool
    layout: str = ""
    """The name of the `packing.Layout`, if the weights are packed."""


Table = dict[MatmulShape, dict[int, TileChoice]]


class Tiles:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._shipped = read_table(_SHIPPED, gpu.fp8) if gpu.hopper else {}
        self._measured = self._shipped | read_table(tuned_file(gpu), gpu.fp8)
        self.in_use: Table = {}

    def choose(self, shape: MatmulShape, rows: int) -> TileChoice:
        if shape not in self.in_use:
            self.in_use[shape] = dict(self._measured.get(shape) or self._of_a_similar_shape(shape))
        rows, choices = row_class(rows), self.in_use[shape]
        if shape.layout:
            # A similar shape's tile of one row would read past inputs that end within a block.
            choices = {} if shape.inputs % 32 else choices
            padded = choices.get(packed_height(rows)) if 1 < rows <= _PACKED_HEIGHTS[-1] else None
            return choices.get(rows) or padded or self._packed_by_rule(shape, rows)
        nearest = min((most for most in choices if most >= rows), default=None)
        return choices[nearest] if nearest else self._by_rule(shape, rows)

    def _of_a_similar_shape(self, shape: MatmulShape) -> dict[int, TileChoice]:
        """The outputs decide how many blocks a tile makes, so they count most."""

        def distance(other: MatmulShape) -> float:
            outputs, inputs = other.outputs / shape.outputs, other.inputs / shape.inputs
            return abs(math.log(outputs)) + abs(math.log(inputs)) / 4

        alike = [
            s for s in self._shipped if replace(shape, outputs=s.outputs, inputs=s.inputs) == s
        ]
        return self._shipped[min(alike, key=distance)] if alike else {}

    def _by_rule(self, shape: MatmulShape, rows: int) -> TileChoice:
        """Tiles as wide as leaves every processor a block, within Ampere's shared memory."""
        if rows > 64:
            tile = Tile(64 if rows <= 256 else 128, 64, 64, 4, 4)
            if shape.fp8 and self._gpu.fp8 and not (self._gpu.scaled_mm or shape.inputs % 16):
                return TileChoice(tile, False, Tile(tile.m, 128, 128, tile.m // 16, 3, narrow=True))
            return TileChoice(tile, cublas=True)
        n = next((n for n in (64, 32) if shape.outputs >= 2 * n * self._gpu.processors), 16)
        return TileChoice(
            Tile(max(triton.next_power_of_2(rows), 16), n, 128, 4 if rows > 16 else 2, 4),
            cublas=False,
        )

    def _packed_by_rule(self, shape: MatmulShape, rows: int) -> TileChoice:
        """A block unpacks and multiplies in turn, so each processor needs several to stay busy."""
        hopper = self._gpu.hopper
        m = packed_height(rows, 256 if hopper else 128)
        k = (256 if m <= 32 else 128 if m <= 128 else 64) // (1 if hopper else 2)
        tile = Tile(m, 64, k, 4, 3, transposed=True, bulk=hopper and m > 32)
        if rows == 1 and shape.inputs % 32 == 0:
            return TileChoice(tile, False, packed_row_tile(shape.inputs))
        blocks = triton.cdiv(rows, tile.m) * triton.cdiv(shape.outputs, tile.n)
        wanted = (3 if rows <= 64 else 2) * self._gpu.processors // blocks
        splits = min(wanted, shape.inputs // 512, 8)
        if splits > 1 and rows <= 512 and shape.epilogue != "store":
            return TileChoice(tile, False, replace(tile, splits=splits))
        return TileChoice(tile, cublas=rows > 512)


def packed_height(rows: int, most: int = 256) -> int:
    """One tile for all the rows if they fit, since each tile unpacks the weights again."""
    return min((height for height in _PACKED_HEIGHTS if rows <= height <= most), default=128)


def packed_row_tile(inputs: int) -> Tile:
    """A thread takes 32 inputs in each step."""
    warps = 1 if inputs <= 3072 else 2 if inputs <= 8192 else 4
    steps = triton.cdiv(inputs, 1024 * warps)
    return Tile(1, 8 if steps == 1 else 4, 1024 * warps, warps, min(steps, 2 if warps == 1 else 3))


def most_tiles(pairs: int, experts: int, m: int) -> int:
    """Of `m` rows, however the pairs fall into the experts' groups."""
    return min(pairs, (pairs + experts * (m - 1)) // m)


def row_class(rows: int) -> int:
    return next((most for most in ROW_CLASSES if rows <= most), ROW_CLASSES[-1])


def tuned_file(gpu: Gpu) -> Path:
    name = re.sub(r"\W+", "-", gpu.name).lower() + ("-hopper" if gpu.hopper else "")
    return cache_folder() / f"tiles-{name}.json"


def read_table(file: Path, fp8_cores: bool = False) -> Table:
    """A file that cannot be used costs speed, never a start."""
    if not file.exists():
        return {}
    try:
        stored = json.loads(file.read_text(encoding="utf-8-sig"))
        if stored["version"] not in (2, FORMAT_VERSION):
            raise ValueError(f"its version is {stored['version']}, not 2 or {FORMAT_VERSION}")
        table: Table = {}
        for shape, rows, tile, cublas, split in stored["choices"]:
            choice = TileChoice(Tile(*tile), cublas, split and Tile(*split))
            if fp8_cores and stored["version"] == 2 and MatmulShape(*shape).fp8 and rows > 64:
                choice = TileChoice(choice.tile, cublas=True)  # Those cores were not tried.
            table.setdefault(MatmulShape(*shape), {})[int(rows)] = choice
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        log.warning("Ignoring %s (%r); remove it and run `tandem bench tune`", file, error)
        return {}
    return table


def write_table(file: Path, table: Table) -> None:
    lines = [
        json.dumps([astuple(shape), rows, *astuple(choice)])
        for shape, choices in table.items()
        for rows, choice in sorted(choices.items())
    ]
    text = f'{{"version": {FORMAT_VERSION}, "choices": [\n' + ",\n".join(lines) + "\n]}\n"
    table_output(file).write(text)


def table_output(file: Path) -> Output:
    return Output(in_cache(file), "a table of tuned tiles", rb'"choices"')
