"""Tests, stresses and times a model that is larger than the GPU.

    python benchmarks/host_experts.py --timed qwen3-30b-a3b-Q4_K.gguf --real granite-Q4_K_M.gguf
                                      [--large gpt-oss-120b] [--by-hand SHARE...] [--only PART...]

| Part | Does |
| stress | Runs the GPU's tests while their process is stopped and resumed at random |
| rows | With a third of the experts: one request, eight, a long prompt, and fixed shares pulled |
| curve | One request and a long prompt, from no expert on the GPU to all |
| fit | The same with no flag but a limit of memory: 12 GB, and for `--large` 24 GB |
| parity | Each placement's logprobs of real text, against float32 |
| follow | The share of real text's picks that have a slot, beside that of fixed slots |

`--large` is a folder with a config, and adds minutes of packing. `--by-hand` gives shares of the
experts, which take three turns with the automatic one in its 12 GB. With `--device portable` the
last two parts need no GPU.
"""

import argparse
import multiprocessing
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tandem.backends.choose import choose_device
from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.distributed.splits.layers import layer_split
from tandem.engine.engine import Engine
from tandem.engine.startup import start_engine
from tandem.messages import Request, Sampling, Update
from tandem.models.model import Model
from tandem.options import EngineOptions
from tandem.text.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1]
TESTS = "tests/backends/cuda/test_hosted.py", "tests/backends/test_host_experts.py"
TEXTS = "LICENSE", "src/tandem/scheduling/scheduler.py", "docs/tour.md", "csrc/matrix.cpp"
PARTS = "stress", "rows", "curve", "fit", "parity", "follow"


def apart(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """In a new process, which gives all of its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def open_engine(model: str, **given: Any) -> Engine:
    options = EngineOptions(model=model, enable_prefix_caching=False, **given)
    return start_engine(options, split=layer_split(options, Model.open(options)))


def run(engine: Engine, prompts: list[list[int]], tokens: int, **more: Any) -> list[Update]:
    """At temperature 1, so that requests do not settle on the same tokens and experts."""
    for number, prompt in enumerate(prompts):
        sampling = Sampling(temperature=1.0, seed=random.getrandbits(30))
        sizes = {"prompt_len": len(prompt), "max_tokens": tokens}
        engine.add(Request(id=number, token_ids=prompt, sampling=sampling, **sizes, **more))
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def seconds(engine: Engine, requests: int, prompt: int, tokens: int) -> float:
    prompts = [random.choices(range(1000, 30000), k=prompt) for _ in range(requests)]
    started = time.perf_counter()
    run(engine, prompts, tokens)
    return time.perf_counter() - started


def stress() -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *TESTS]
    with subprocess.Popen(command, cwd=ROOT) as tests:
        while tests.poll() is None:
            time.sleep(random.uniform(0, 0.03))
            tests.send_signal(signal.SIGSTOP)
            time.sleep(10 ** random.uniform(-5, -2))
            tests.send_signal(signal.SIGCONT)
    if tests.returncode:
        sys.exit("The tests failed, so nothing is timed")


def timed(model: str, whole: bool = False, **options: Any) -> None:
    started = time.perf_counter()
    engine = open_engine(model, **options)
    print(f"\n{options}, up in {time.perf_counter() - started:.0f} s: {engine.info.summary}")
    print(f"  context: {engine.info.max_model_len:,} tokens")
    seconds(engine, 1, 16, 4)
    rates = sorted(256 / seconds(engine, 1, 128, 256) for _ in range(3))
    print("  one request: {1:.1f} tokens a second ({0:.1f} to {2:.1f})".format(*rates))
    if engine.info.max_model_len > 8192:
        print(f"  8,192 tokens: {1e3 * min(seconds(engine, 1, 8192, 1) for _ in range(2)):.0f} ms")
    if whole:
        print(f"  eight requests: {8 * 256 / seconds(engine, 8, 128, 256):.1f} tokens a second")
    free, total = torch.cuda.mem_get_info()  # With what torch keeps for reuse.
    print(f"  in use on the GPU: {(total - free) / 1e9:.2f} GB")
    if not (residency := engine.residency):
        return
    backend: Any = engine.store
    picks, host = residency.picks[:, 0], backend.host
    # Well above the share, routing is uneven, and the figures flatter.
    print(f"  picks that now have a slot: {picks[residency.slots >= 0].sum() / picks.sum():.0%}")
    print(f"  cores: {host.bandwidth / 1e9:.0f} GB/s, link: {host.link_bandwidth / 1e9:.0f} GB/s")
    if whole and host.link_bandwidth:
        pulled = backend.kernels.hosted.pulled
        for share in None, 0, 0.2, 0.3, 0.4, 0.5:
            if share is not None:
                pulled.fill_(share)
            one, eight = (n * k / seconds(engine, n, 1, k) for n, k in ((1, 64), (8, 16)))
            print(f"  pulling {'by the pace' if share is None else share}: {one:.1f}, {eight:.1f}")


def real_texts(model: str, length: int) -> list[list[int]]:
    tokenizer = load_tokenizer(open_checkpoint(model), None)
    return [tokenizer.encode((ROOT / name).read_text())[:length] for name in TEXTS]


def logprobs(model: str, length: int, **options: Any) -> np.ndarray:
    if "gpu_memory_utilization" not in options:
        options["kv_cache_memory_bytes"] = 2**29
    engine = open_engine(model, max_model_len=2048, max_num_seqs=4, **options)
    if "+" in options["device"] and len(engine.info.weights) < 2:
        sys.exit(f"{options} left the whole model on one device")
    [update] = run(engine, real_texts(model, length)[2:3], 1, prompt_logprobs=0)
    return np.array([score.logprob for score in update.prompt_scores or ()])


def parity(model: str, device: str, length: int) -> None:
    """A mix of two backends may be half as far again from float32 as the worse of them."""
    exact = apart(
        logprobs,
        model,
        length,
        device="portable:cuda" if device == "cuda" else device,
        dtype="float32",
    )
    short = {"device": device, "max_num_batched_tokens": 32}
    placements: list[dict[str, Any]] = [{"device": "cpu"}, {"device": device}][
        : 1 + (device == "cuda")
    ]
    alone, errors = len(placements), []
    placements += [
        short | {"gpu_experts": 0.0},
        short | {"gpu_experts": 0.33},
        {"device": "cpu+cpu"},
    ]
    if device == "cuda":
        hosted = {"device": device, "gpu_experts": 0.33}
        placements += [hosted, hosted | {"deterministic": True}, {"device": "cuda:0+cuda:0"}]
        placements += [{"device": "cuda+cpu", "gpu_memory_utilization": share_of_gpu(2.2e9)}]
    for options in placements:
        errors.append(np.sqrt(np.mean((apart(logprobs, model, length, **options) - exact) ** 2)))
        verdict = "ok" if errors[-1] <= 1.5 * max(errors[:alone]) else "BEYOND THE BOUND"
        print(f"{options}: RMS error {errors[-1]:.4f}, {verdict}", flush=True)


def follow(model: str, device: str, length: int) -> None:
    """Steps of eight tokens stand for decoding."""
    sizes = {"max_model_len": 2048, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    engine = open_engine(
        model, device=device, gpu_experts=1 / 3, kv_cache_memory_bytes=2**29, **sizes
    )
    residency = engine.residency
    assert residency
    first = residency.slots >= 0
    if device == "cuda":
        engine.store.kernels.hosted.pulled.fill_(0)  # type: ignore[attr-defined]
    run(engine, real_texts(model, length), 1)
    picks, hosted = residency.picks.sum((0, 2))
    fixed = residency.picks[:, 0][first].sum()
    print(f"A third serve {1 - hosted / picks:.1%} of picks, or {fixed / picks:.1%} if fixed")


def share_of_gpu(size: float) -> float:
    return size / apart(choose_device("cuda").memory).total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in "--timed", "--real", "--large":
        parser.add_argument(name)
    parser.add_argument("--by-hand", type=float, nargs="+", default=[])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=600, help="Of each real text")
    given = parser.parse_args()
    parts, device = given.only, given.device
    if "stress" in parts:
        stress()
    roomy = {"device": device, "max_model_len": 16384}
    if given.timed and "rows" in parts:
        apart(timed, given.timed, True, gpu_experts=1 / 3, **roomy)
    for share in (0.0, 2 / 3, 1.0) if given.timed and "curve" in parts else ():
        apart(timed, given.timed, gpu_experts=share, **roomy)
    if given.timed and "fit" in parts:
        small = {"device": device, "gpu_memory_utilization": share_of_gpu(12e9)}
        for chosen in [None, *given.by_hand] * (3 if given.by_hand else 1):
            apart(timed, given.timed, gpu_experts=chosen, **small)
    if given.large and "fit" in parts:
        limit = {"gpu_memory_utilization": share_of_gpu(24e9), "load_format": "dummy"}
        apart(timed, given.large, device=device, **limit)
    if given.real and "parity" in parts:
        parity(given.real, device, given.tokens)
    if given.real and "follow" in parts:
        apart(follow, given.real, device, given.tokens)


if __name__ == "__main__":
    main()
