"""What a round of drafting and verifying costs, and the acceptance at which it breaks even.

    python benchmarks/draft_round.py TARGET DRAFT|mtp [--quantization q4_0] [--requests 1,16]

The models need only a config. Random weights agree on nothing, which shows what a useless drafter
costs and says nothing of any speed-up. A logit bias then makes every draft right, since a recurrent
model pays for those a second time.
"""

import argparse
import copy
import itertools
import random
import statistics
import time
from unittest import mock

import numpy as np

from tandem.backends.choose import Device
from tandem.engine.engine import Engine
from tandem.engine.startup import start_engine
from tandem.graph.graph import LOGITS, Graph
from tandem.messages import Request, Sampling
from tandem.options import EngineOptions
from tandem.speculation.drafter import Offer
from tandem.speculation.ngram import NgramDrafter

IDS = itertools.count()
FAVOURED = 1000


class FreeDrafter(NgramDrafter):
    """Takes no time, and so leaves what a round costs beyond its drafter."""

    def offer(self, state):
        return Offer(16)

    def propose(self, wanted):
        return [[FAVOURED] * count for _, count in wanted]

    def complete(self, plan):
        """Where it goes ahead, its drafts are whatever the rows hold."""


def start_both(options: EngineOptions) -> list[Engine]:
    """Without and with drafts, on the same weights: where those lie can change a step by 30%."""

    def open_with_plain(device, graphs, *rest, usual=Device.open):
        if options.draft_model == "mtp":
            head, model = graphs
            graphs = head, Graph({LOGITS: model.outputs[LOGITS]}), model
        return usual(device, graphs, *rest)

    with mock.patch.object(Device, "open", open_with_plain):
        engine = start_engine(options)
    plain = copy.copy(engine)
    plain.speculator = None
    if options.draft_model == "mtp":
        plain.executor = engine.executor.for_program(1)
    return [plain, engine]


def step_seconds(engine: Engine, requests: int, tokens: int, prompt: int = 32, bias: float = 0):
    for number in itertools.islice(IDS, requests):
        ids = random.Random(number).choices(range(1001, 30000), k=prompt)
        own = {"sampling": Sampling(logit_bias={FAVOURED: bias} if bias else {})}
        engine.add(Request(id=number, token_ids=ids, prompt_len=prompt, max_tokens=tokens, **own))
    marks = [time.perf_counter()]
    while engine.busy:
        engine.step()
        marks.append(time.perf_counter())
    return np.diff(marks)


def compare(name: str, engines: list[Engine], pairs: int, *work: int) -> None:
    """They take turns at going first."""
    ratios = []
    for pair in range(pairs):
        order = engines[:: 1 if pair % 2 else -1]
        seconds = {engine: step_seconds(engine, *work).sum() for engine in order}
        ratios.append(seconds[engines[1]] / seconds[engines[0]])
    low, median, high = np.percentile(ratios, [25, 50, 75])
    print(f"{name}: {median:.3f} times the time (quartiles {low:.3f}, {high:.3f})", flush=True)


def break_even(length: int, wrong: float, right: float) -> str:
    """The chance of each draft at which a round yields as many tokens as it costs plain steps."""
    chances = np.linspace(0, 1, 101)
    accepted = sum(chances**depth for depth in range(1, length + 1))
    pays = 1 + accepted >= wrong + (right - wrong) * accepted / length
    return f"{chances[pays.argmax()]:.0%}" if pays.any() else "never"


def rounds(plain: Engine, engine: Engine, length: int) -> str:
    """In plain steps, of which some are timed beside each kind of round."""
    speculator, costs = engine.speculator, []
    drafter, speculator.fixed_length = speculator.drafter, length
    free = FreeDrafter(engine.executor.drafts)
    for speculator.drafter, bias in (free, 0), (drafter, 0), (drafter, 100):
        step = statistics.median(step_seconds(plain, 1, 16))
        # A request's last rounds have fewer drafts, and must be too few to move the median.
        tokens = 12 * length * (1 + length * bool(bias))
        costs.append(statistics.median(step_seconds(engine, 1, tokens, bias=bias)) / step)
    beyond, wrong, right = costs
    return (
        f"{length} drafts, in steps of {step * 1e3:.2f} ms: {beyond:.2f} beyond the drafter, "
        f"{wrong:.2f} if wrong, {right:.2f} if right; even at {break_even(length, wrong, right)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--quantization")
    parser.add_argument("--requests", default="1,16", help="at once, with a useless drafter")
    parser.add_argument("--pairs", type=int, default=10, help="of runs, for each of those")
    parser.add_argument("--lengths", default="1,2,4")
    args = parser.parse_args()
    options = {"load_format": "dummy", "quantization": args.quantization, "max_model_len": 2048}
    options |= {"kv_cache_memory_bytes": 2**32, "max_num_seqs": 32, "language_model_only": True}
    plain, engine = engines = start_both(
        EngineOptions(model=args.target, draft_model=args.draft, **options)
    )
    for each in engines:
        step_seconds(each, 1, 32)
    for requests in map(int, filter(None, args.requests.split(","))):
        compare(f"A useless drafter, {requests} at once", engines, args.pairs, requests, 64)
    if args.requests:
        compare("A prompt of 256 tokens", engines, args.pairs, 1, 1, 256)
    stats = engine.stats()
    print(f"{stats.accepted_draft_tokens} of {stats.draft_tokens} drafts were right")
    for length in map(int, filter(None, args.lengths.split(","))):
        print(rounds(plain, engine, length), flush=True)


if __name__ == "__main__":
    main()
