"""Throughput at every batch size to 64 and every eighth to 256, and where it falls.

    python benchmarks/batch_sweep.py SHAPE

Requests are 128 + 256 tokens on random weights, timed with prefill included. Both sides of a fall
of 2% or more are run twice more, and their medians count.
"""

import itertools
import random
import statistics
import sys
import time

from tandem import LLM, SamplingParams

SIZES = [*range(1, 65), *range(72, 257, 8)]
PROMPT, OUTPUT = 128, 256


def main(model: str) -> None:
    llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, max_model_len=16384)
    params = SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True, detokenize=False)

    def rate(size: int) -> float:
        prompts = [random.choices(range(1000, 30000), k=PROMPT) for _ in range(size)]
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return size * OUTPUT / (time.perf_counter() - started)

    def change(smaller: int, larger: int) -> float:
        return statistics.median(rates[larger]) / statistics.median(rates[smaller]) - 1

    rate(8)
    rates = {size: [rate(size)] for size in SIZES}
    print(*(f"{size}:{first:.0f}" for size, [first] in rates.items()), flush=True)
    for pair in itertools.pairwise(SIZES):
        if change(*pair) <= -0.02:
            for size in pair * 2:
                rates[size].append(rate(size))
        if change(*pair) < 0:
            print(f"{pair[0]} to {pair[1]}: {change(*pair):+.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
