import random

import numpy as np
import pytest

from tandem.messages import Request
from tandem.scheduling.state import RequestState
from tandem.speculation.ngram import NgramDrafter
from tests.support.driver import Driver


@pytest.mark.parametrize(
    ("tokens", "proposal"),
    [
        ([1], None),
        ([1, 2, 3, 4], None),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([7, 1, 2, 3, 9, 1, 2, 4, 7, 1, 2], [3, 9, 1, 2]),  # The longer match beats the later.
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2, 4]),
        ([5, 5, 5], [5, 5, 5, 5]),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4, 5]),
        ([1 << 8, 2 << 8, 0, 1, 2], None),  # The bytes of 1, 2 occur earlier, but not as tokens.
    ],
)
def test_proposals(tokens, proposal):
    request = Request(id=0, token_ids=tokens, prompt_len=len(tokens), max_tokens=9)
    state, drafter = RequestState(request, 99), NgramDrafter()
    assert (drafter.offer(state) and drafter.propose([(state, 4)])[0]) == proposal


def test_the_gpu_looks_up_what_the_host_would(gpu, tiny_model):
    driver, rng = (
        Driver(tiny_model("llama"), gpu, context=6000, pages=400, step_tokens=8),
        random.Random(0),
    )
    rows = driver.backend.kernels.rows
    for length, ids in (2, 1), (9, 2), (300, 2), (300, 40), (5000, 2), (5000, 900):
        tokens = rng.choices(range(ids), k=length - 1)
        tokens.append(rng.choice(tokens))
        driver.join(1, tokens)
        driver.backend.drafts.look_up(np.array([[1, length, 16, 0]], np.int32))
        state = RequestState(Request(id=0, token_ids=tokens, prompt_len=length, max_tokens=9), 99)
        [expected] = NgramDrafter().propose([(state, 16)])
        assert rows.data[1, rows.tokens_at :][: length + 16].tolist() == tokens + expected
        driver.free_all_pages()
