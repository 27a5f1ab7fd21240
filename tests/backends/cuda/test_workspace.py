import pytest

pytest.importorskip("triton")

import torch

from tandem.backends.cuda.workspace import Workspace


def test_operations_share_memory_even_after_it_has_grown():
    workspace = Workspace(torch.device("cpu"))
    [early] = workspace.take((torch.int32, 3))
    first, second = workspace.take((torch.uint8, 5, 3), (torch.float32, 1000))
    [late] = workspace.take((torch.int32, 2))
    assert len(workspace.bytes) == 256 + 4096
    first.fill_(1), second.fill_(2)
    assert early.tolist() == [0x01010101] * 3 and late.tolist() == [0x01010101] * 2
    assert (first == 1).all() and (second == 2).all()
