"""Throughput at every batch size to 64 and at the edges of tiles to 256, and where it falls.

    python benchmarks/batch_sweep.py SHAPE|FILE [--quantization fp8] [--sizes 32,33] [--offline]

Requests are 128 + 256 tokens, timed with prefill included, on an engine as a server starts it, or
as `LLM` does. Both sides of a fall of 2% or more are run twice more, and their medians count.
"""

import argparse
import itertools
import random
import statistics
import time
from pathlib import Path

from tandem.engine.startup import start_engine
from tandem.messages import Request, Sampling
from tandem.options import EngineOptions

SIZES = sorted({*range(1, 65), *range(65, 257, 16), *range(72, 257, 8)})
PROMPT, OUTPUT = 128, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--sizes", type=lambda text: list(map(int, text.split(","))), default=SIZES)
    parser.add_argument("--offline", action="store_true")
    args = parser.parse_args()
    options = EngineOptions(
        model=args.model,
        load_format="auto" if Path(args.model).is_file() else "dummy",
        quantization=args.quantization,
        max_model_len=16384,
    )
    engine = start_engine(options, serving=not args.offline)
    print("Turns:", engine.scheduler.turns)

    def rate(size: int) -> float:
        prompts = [random.choices(range(1000, 30000), k=PROMPT) for _ in range(size)]
        own = {"prompt_len": PROMPT, "max_tokens": OUTPUT, "sampling": Sampling()}
        started = time.perf_counter()
        for number, token_ids in enumerate(prompts):
            engine.add(Request(id=number, token_ids=token_ids, **own))
        while engine.busy:
            engine.step()
        return size * OUTPUT / (time.perf_counter() - started)

    def change(smaller: int, larger: int) -> float:
        return statistics.median(rates[larger]) / statistics.median(rates[smaller]) - 1

    rate(8)
    rates = {size: [rate(size)] for size in args.sizes}
    print(*(f"{size}:{first:.0f}" for size, [first] in rates.items()), flush=True)
    for pair in itertools.pairwise(args.sizes):
        if change(*pair) <= -0.02:
            for size in pair * 2:
                rates[size].append(rate(size))
        if change(*pair) < 0:
            print(f"{pair[0]} to {pair[1]}: {change(*pair):+.1%}", flush=True)


if __name__ == "__main__":
    main()
