"""Every block type, unpacked, against the gguf package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.checkpoints.gguf import codes
from tandem.checkpoints.gguf.blocks import TYPES, unpack_blocks
from tandem.errors import CheckpointError


@pytest.mark.parametrize("load", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", TYPES)
def test_any_bits_decode_exactly(dtype, load):
    kind = gguf.GGMLQuantizationType[dtype]
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (40, 512 // inputs * size), np.uint8)
    if dtype == "MXFP4":  # Its lowest and highest exponent are no numbers in float32.
        rows[:, ::size] = rows[:, ::size].clip(1, 254)
    with np.errstate(all="ignore"):
        found = np.asarray(unpack_blocks(load(rows), dtype).floats())
        np.testing.assert_array_equal(found, gguf.dequantize(rows, kind))


def test_types_have_the_numbers_and_sizes_of_the_gguf_package():
    for number, found in codes.TENSOR_TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert found == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
    for name in ("NORMAL", "UNKNOWN", "CONTROL", "USER_DEFINED"):
        assert getattr(codes, name) == gguf.TokenType[name]


def test_nvfp4_takes_the_scale_of_its_matrix_or_expert(tmp_path):
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.default_rng(0).integers(0, 127, (3, 8, 180), np.uint8)

    def read(scales):
        writer = gguf.GGUFWriter(path := tmp_path / f"{len(scales)}.gguf", "llama")
        for name, rows in {"dense": blocks[0], "bare": blocks[1], "stack": blocks}.items():
            writer.add_tensor(f"{name}.weight", rows, raw_dtype=kind)
        writer.add_tensor("dense.scale", np.float32([0.25]))
        writer.add_tensor("stack.scale", np.float32(scales))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return open_checkpoint(str(path)).weights().tensors

    tensors, unscaled = read([2, 4, 8]), gguf.dequantize(blocks, kind)
    assert tensors.keys() == {"dense.weight", "bare.weight", "stack.weight"}
    both = tensors["bare.weight"].unpack_with([tensors["dense.weight"]], torch.tensor).floats()
    np.testing.assert_array_equal(both, np.vstack([unscaled[1], unscaled[0] / 4]))
    last = tensors["stack.weight"].unstack()[2].rows(4, 4)
    np.testing.assert_array_equal(last.floats(), unscaled[2, 4:] * 8)
    with pytest.raises(CheckpointError, match=r"'stack.scale' is F32 \[2\], but .* F32 \[3\]"):
        read([2, 4])
