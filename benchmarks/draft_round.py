"""What one round of drafting and verifying costs, by draft length, on random weights.

    python benchmarks/draft_round.py TARGET DRAFT

Both need only a config. Random weights agree on nothing, so this says nothing of any speed-up. The
first lines show what a useless draft costs when the controller picks the lengths.
"""

import itertools
import random
import statistics
import sys
import time

from tandem.engine.engine import Engine
from tandem.engine.startup import start_engine
from tandem.messages import Request
from tandem.options import EngineOptions

IDS = itertools.count()


def step_milliseconds(engine: Engine, requests: int, tokens: int) -> list[float]:
    for number in itertools.islice(IDS, requests):
        prompt = random.Random(number).choices(range(1000, 30000), k=128)
        engine.add(Request(id=number, token_ids=prompt, prompt_len=128, max_tokens=tokens))
    marks = [time.perf_counter()]
    while engine.busy:
        engine.step()
        marks.append(time.perf_counter())
    return [(end - start) * 1e3 for start, end in itertools.pairwise(marks)]


def main(target: str, draft: str) -> None:
    options = EngineOptions(
        model=target, draft_model=draft, load_format="dummy", max_model_len=4096, deterministic=True
    )
    engine = start_engine(options)
    speculator = engine.speculator
    assert speculator
    for requests in (1, 4, 16, 32):
        totals = []
        for engine.speculator in (None, speculator):
            step_milliseconds(engine, requests, 2)
            totals.append(sum(step_milliseconds(engine, requests, 192)))
        print(f"{requests} at once, useless draft: {totals[0] / totals[1]:.3f}x plain decoding")
    for length in range(9):
        engine.speculator, speculator.fixed_length = speculator if length else None, length
        print(f"{length} drafts: {statistics.median(step_milliseconds(engine, 1, 40)):.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
