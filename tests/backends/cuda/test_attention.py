"""Runs of tokens over a long cache, whose attention may be split along the context."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.program import CudaProgram
from tandem.checkpoints.types import ArrayTensor
from tandem.graph.graph import Graph
from tandem.messages import PAGE_SIZE
from tests.backends.test_nodes import Parts, rounded
from tests.support.driver import Driver
from tests.support.oracle import rms

CONTEXT = 2700


def attend(graph, device, runs, **options):
    """Over a cache of random keys and values, with NaN from each run's start."""
    driver = Driver(graph, device, rows=4, step_tokens=128, context=CONTEXT, pages=680, **options)
    rng, layout = np.random.default_rng(0), driver.layout
    head_dim = graph.attention[0].spec.head_dim
    for row, start, _ in runs:
        driver.join(row, [0] * CONTEXT)
        for table in range(layout.kv_tables):
            pages = driver.tables[row, table]
            values = rounded(rng.normal(size=len(pages) * layout.page_values))
            unwritten = np.arange(len(pages) * PAGE_SIZE).reshape(-1, 1, PAGE_SIZE, 1) >= start
            np.copyto(values.reshape(len(pages), -1, PAGE_SIZE, head_dim), np.nan, where=unwritten)
            driver.backend.import_pages(
                pages, values.view(np.uint8), "float32", table
            ).synchronize()
    tokens = sum(count for *_, count in runs)
    inputs = {
        n: rounded(2 * rng.normal(size=(128, x.width)))[:tokens] for n, x in graph.inputs.items()
    }
    outputs = {n: np.zeros((tokens, x.width), np.float32) for n, x in graph.outputs.items()}
    driver.forward(runs, inputs, outputs)
    return np.hstack(list(outputs.values()))


@pytest.fixture
def mixes(gpu, monkeypatch):
    """Of each step, on a GPU with so many processors that they do not depend on this one."""
    opened, begin, found = replace(Gpu.open(gpu), processors=24), CudaProgram._begin_step, []
    monkeypatch.setattr(Gpu, "open", lambda *args, **kwargs: opened)

    def watch(*args):
        tokens, mix = begin(*args)
        found.append(mix)
        return tokens, mix

    monkeypatch.setattr(CudaProgram, "_begin_step", watch)
    return found


@pytest.mark.parametrize(
    ("head_dim", "own"),
    [(64, {}), (128, {"window": 2100}), (256, {"softcap": 3.0}), (512, {})],
    ids=["64", "128", "256", "512"],
)
def test_a_split_run_beside_whole_ones_and_single_tokens(gpu, mixes, head_dim, own):
    p = Parts()
    node = p.attention(*(p.given(n * head_dim) for n in (3, 1, 1)), head_dim=head_dim, **own)
    graph = Graph({"y": replace(node, sinks=ArrayTensor("t", np.float32([-3, 6, 9])))})
    runs = [(0, 2500, 1), (2, 2630, 25), (1, 3, 18)]
    ours, exact = attend(graph, gpu, runs), attend(graph, "portable", runs)
    assert mixes == [Mix.SPLIT_CHUNKS]
    assert all(rms(a - b) / rms(b) < 2e-2 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize(
    ("runs", "mix"),
    [
        ([(0, 2500, 1), (2, 2630, 25), (1, 3, 18)], Mix.SPLIT_CHUNKS),
        ([(0, 0, 32), (1, 96, 32), (2, 1000, 25), (3, 110, 39)], Mix.CHUNKS),
    ],
    ids=["split", "whole"],
)
@pytest.mark.parametrize("windows", [[None], [2100, None, None]], ids=["uniform", "windowed"])
def test_the_prompt_kernel_ends_anywhere_in_a_page_or_a_tile(gpu, mixes, runs, mix, windows):
    p, sizes = Parts(), (8 * 128, 2 * 128, 2 * 128)
    layers = (p.attention(*map(p.given, sizes), head_dim=128, window=each) for each in windows)
    graph = Graph({f"y{number}": node for number, node in enumerate(layers)})
    ours, exact = attend(graph, gpu, runs), attend(graph, "portable", runs)
    assert mixes == [mix]
    assert all(rms(a - b) / rms(b) < 2e-2 for a, b in zip(ours, exact, strict=True))


def test_a_deterministic_run_has_the_bits_of_a_single_token(gpu, mixes):
    p = Parts()
    graph = Graph({"y": p.attention(*map(p.given, (512, 256, 256)), head_dim=256)})
    run = attend(graph, gpu, [(0, 2600, 20)], deterministic=True)
    singles = attend(graph, gpu, [(0, 2600, 2)], deterministic=True)
    assert mixes == [Mix.CHUNKS, Mix.SPLIT_TOKENS]
    np.testing.assert_array_equal(run[:2], singles)
