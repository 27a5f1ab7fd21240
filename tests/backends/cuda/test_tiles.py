import pytest
import torch

pytest.importorskip("triton")

from tandem.backends.cuda import tiles
from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.tiles import MatmulShape, Tile, TileChoice, Tiles

SHAPE = MatmulShape("add", 2304, 9216, fp8=False)
OWN = TileChoice(Tile(8, 32, 128, 2, 3, transposed=True), cublas=False)


@pytest.fixture(params=[True, False], ids=["hopper", "other"])
def card(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Gpu(torch.device("cpu"), "Some GPU 24GB", 100, hopper=request.param)


def test_every_row_count_of_an_unmeasured_shape_has_a_tile(card):
    chooser = Tiles(card)
    for rows in [*range(1, 600), 100_000]:
        tile = chooser.choose(SHAPE, rows).tile
        assert sum(tile.bands) == tile.m and tile.in_order
        assert card.hopper or not tile.bulk


def test_a_tuned_file_wins(card):
    tiles.write_table(tiles.tuned_file(card), {SHAPE: {8: OWN}})
    assert Tiles(card).choose(SHAPE, 5) == OWN
    assert Tiles(card).choose(SHAPE, 9) != OWN


def test_a_split_tile_is_stored(card):
    table = {SHAPE: {144: TileChoice(OWN.tile, False, Tile(144, 128, 64, 8, 5, True, splits=4))}}
    tiles.write_table(tiles.tuned_file(card), table)
    assert tiles.read_table(tiles.tuned_file(card)) == table


def test_a_file_of_version_2_applies(card):
    file = tiles.tuned_file(card)
    file.parent.mkdir(parents=True)
    file.write_text(
        '{"version": 2, "choices": [\n'
        '[["rotate", 3072, 2048, false], 8, [8, 32, 128, 2, 3, true, false, true, 1], false, null],'
        '[["rotate", 3072, 2048, false], 96, [64, 64, 64, 4, 6, false, true, false, 1], true, null]'
        "]}\n"
    )
    shape, tall = (
        MatmulShape("rotate", 3072, 2048, fp8=False),
        Tile(64, 64, 64, 4, 6, False, True, False),
    )
    assert [Tiles(card).choose(shape, rows) for rows in (1, 8)] == [OWN, OWN]
    assert [Tiles(card).choose(shape, rows) for rows in (81, 96)] == [TileChoice(tall, True)] * 2


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 4, "choices": []}',
        '{"version": 2, "choices": [[1]]}',
        '{"version": 2, "choices": [[["add", 8, 8, false], 8, [8, 33, 64, 4, 4], false, null]]}',
        '{"version": 2, "choices": [[["add", 8, 8, false], 8, [120, 32, 64, 4, 4], false, null]]}',
    ],
)
def test_a_damaged_file_is_named_and_ignored(card, text, caplog):
    expected, file = Tiles(card).choose(SHAPE, 8), tiles.tuned_file(card)
    file.parent.mkdir()
    file.write_text(text)
    assert Tiles(card).choose(SHAPE, 8) == expected
    assert str(file) in caplog.text


def test_inputs_that_end_within_a_block_get_no_packed_tile_of_one_row(card):
    for inputs, whole in (4096, True), (200, False):
        split = Tiles(card).choose(MatmulShape("add", 4096, inputs, False, "int4/32"), 1).split
        assert (split is not None and split.m == 1) == whole


@pytest.mark.parametrize("layout", ["int4/32", "int4/128", "int8/32"])
def test_a_batch_is_never_padded_to_twice_its_rows_in_packed_tiles(card, layout):
    chooser, shape = Tiles(card), MatmulShape("gated", 28672, 4096, False, layout)
    for rows in range(17, 257):
        choice = chooser.choose(shape, rows)
        height = (choice.split or choice.tile).m
        assert -(-rows // height) * height < 2 * rows
