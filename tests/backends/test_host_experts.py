"""Experts on the host give the answers of one device, wherever each of them is."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tandem.backends.host_experts import HOST_ROWS, Residency, slot_counts
from tandem.checkpoints.types import ArrayTensor
from tandem.engine.startup import start_engine
from tandem.errors import OptionError
from tandem.graph.graph import Graph
from tandem.graph.nodes import Input
from tandem.options import EngineOptions
from tests.backends.test_nodes import WIDTH, Parts, experts_of_gemma, experts_of_gpt_oss, rounded
from tests.distributed.splits.test_attention import answers
from tests.support.driver import Driver
from tests.support.oracle import rms


@pytest.fixture(params=["portable", "cuda"])
def holder(request):
    """A backend that can leave experts to the host."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else request.param


def in_a_row(p, layers=3):
    x = p.x
    for _ in range(layers):
        x += p.experts(p.norm(x), top_k=6) * 2
    return {"y": p.norm(x)}


def run(driver, rows, seed=0):
    graph, rng = driver.graph, np.random.default_rng(seed)
    inputs = {name: rounded(rng.normal(size=(rows, x.width))) for name, x in graph.inputs.items()}
    out = np.empty((rows, graph.outputs["y"].width), np.float32)
    driver.free_all_pages()
    driver.join(0, [0] * rows)
    driver.forward([(0, 0, rows)], inputs, {"y": out})
    return out


@pytest.mark.parametrize(
    ("build", "share"),
    [(in_a_row, 0.4), (experts_of_gpt_oss, 0), (experts_of_gemma, 0.5)],
)
def test_the_sum_is_that_of_one_device(holder, build, share):
    graph = Graph(build(Parts()))
    split, whole = Driver(graph, holder, gpu_experts=share), Driver(graph, "portable")
    if holder == "cuda":  # Some of the missing experts go each way, whatever the link's speed.
        split.backend.kernels.hosted.pulled.fill_(0.4)
    for rows in (1, 11, HOST_ROWS + 1, 2):
        expected = run(whole, rows)
        bound = 1e-5 if holder == "portable" else 0.02
        assert rms(run(split, rows) - expected) < bound * rms(expected)
    picks, hosted = split.backend.host.residency.picks.sum((0, 2))
    assert 0 < hosted <= picks


def test_the_cores_keep_a_pace_for_each_row_count():
    driver = Driver(Graph(in_a_row(Parts(), 1)), "portable", gpu_experts=0)
    paces = driver.backend.host.runner.mailbox()[:4, 2]
    paces[1] = 1e-12
    run(driver, 2), run(driver, 3)
    # However long a request takes, it counts as no more than twice the pace.
    assert paces[1] == pytest.approx(1e-12 * 17 / 16, abs=0, rel=1e-5)
    assert paces[2] > 0 and not paces[[0, 3]].any()


def favouring_the_last(p):
    """Their slots begin with the first experts, which no token picks."""
    bias = ArrayTensor("bias", np.float32([-50, -50, -50, 0, 0, 0]))
    return Graph({"y": p.routed(Input("x", WIDTH), bias=bias)})


def test_experts_move_to_where_they_are_used(holder):
    graph = favouring_the_last(Parts())
    split, whole = Driver(graph, holder, gpu_experts=0.5), Driver(graph, "portable")
    residency = split.backend.host.residency
    for step, rows in enumerate((10, 5, HOST_ROWS + 1, 5, 5)):
        before, expected = residency.picks.sum((0, 2)), run(whole, rows, step)
        assert rms(run(split, rows, step) - expected) < 0.02 * rms(expected)
    assert sorted(residency.slots[0, 3:]) == [0, 1, 2]
    assert (residency.picks.sum((0, 2)) - before).tolist() == [15, 0]


def test_deterministic_keeps_every_expert_in_its_place(gpu):
    driver = Driver(favouring_the_last(Parts()), gpu, gpu_experts=0.7, deterministic=True)
    many = run(driver, HOST_ROWS + 1)
    for rows in (1, 9, 1):
        assert np.array_equal(run(driver, rows), many[:rows])
    assert driver.backend.host.residency.slots.tolist() == [[0, 1, 2, 3, -1, -1]]


def follow(residency, chances, steps):
    """Returns the number of moves."""
    rng, moves = np.random.default_rng(0), 0
    for _ in range(steps):
        noise = rng.gumbel(size=residency.slots.shape) + np.log(chances)
        residency.picks[:, 0] += noise >= np.sort(noise)[:, -4:-3]
        moves += len(residency.moves())
    return moves


def test_residency_follows_a_change_of_subject():
    residency, chances = Residency([8, 8, 0, 32], 32, 4, fixed=False), np.ones(32)
    for busy in (slice(20, 28), slice(4, 12)):
        chances[:], chances[busy] = 1, 12
        follow(residency, chances, 500)
        assert (np.sort(residency.slots[:2, busy]) == np.arange(8)).all()
    assert (residency.slots >= 0).sum(1).tolist() == [8, 8, 0, 32]


def test_even_routing_moves_few_experts():
    assert follow(Residency([11] * 8, 32, 4, fixed=False), np.ones(32), 1000) < 200


def test_slots_add_up_to_the_share():
    layers = [Parts().experts(Input("x", WIDTH))] * 10
    counts = slot_counts(layers, 0.25)
    assert sum(counts) == 15 and set(counts) == {1, 2}


@pytest.mark.parametrize(
    ("name", "device", "options", "words"),
    [
        ("llama", "portable", {"gpu_experts": 0.5}, "has none"),
        ("qwen3-moe", "cpu", {"gpu_experts": 0.5}, "needs a GPU"),
        ("qwen3-moe", "portable", {"gpu_experts": 33}, "from 0 to 1: 33"),
        ("qwen3-moe", "portable", {"gpu_experts": float("nan")}, "from 0 to 1: nan"),
    ],
)
def test_what_cannot_work_is_refused(tiny_model, name, device, options, words):
    with pytest.raises(OptionError, match=words):
        Driver(tiny_model(name), device, **options)


@pytest.mark.slow
def test_every_feature_gives_the_whole_models_tokens(tiny_model):
    """Batching, the prefix cache, drafts, a grammar and recurrent layers."""
    options = EngineOptions(model=str(tiny_model("qwen3.5-moe")), dtype="float32", threads=1)
    options = replace(
        options, device="portable", max_num_batched_tokens=72, draft_model="ngram", draft_tokens=3
    )
    engine = start_engine(replace(options, gpu_experts=0.5))
    expected = answers(start_engine(options))
    for found, index in itertools.product([answers(engine), answers(engine)], (0, 1, 3)):
        assert [token for token, _ in found[index]] == [token for token, _ in expected[index]]
    stats = engine.stats()
    assert stats.prefix_hit_tokens and 0 < stats.host_expert_picks < stats.expert_picks
    assert [device for device, _ in engine.info.weights] == ["cpu", "host"]
    assert "50% of the experts" in engine.info.summary and "predicted" in engine.info.summary
