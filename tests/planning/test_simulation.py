"""The simulation against arithmetic, and its shortcuts against the long way round."""

import random
import statistics
from dataclasses import replace

import pytest

from tandem.options import EngineOptions
from tandem.planning import worker
from tandem.planning.frontier import LatencyLimits
from tandem.planning.hardware import choose_hardware
from tandem.planning.holdings import Setup
from tandem.planning.planner import Plan
from tandem.planning.servers import ServerLayout
from tandem.planning.simulation import Simulation
from tandem.planning.workload import Job, make_workload
from tandem.timing.costs import StepShape

HARDWARE = choose_hardware(["a100", "epyc-9654"])
GPU, CPU = HARDWARE.devices
SINGLE = ServerLayout(engines=(GPU,), link=HARDWARE.link)
SERVERS = [
    SINGLE,
    replace(SINGLE, engines=(GPU, GPU, CPU)),
    replace(SINGLE, prefills=(GPU,)),
    replace(SINGLE, attention=CPU),
    replace(SINGLE, draft=GPU),
    replace(SINGLE, drafts_locally=True),
    replace(SINGLE, offload_bytes=8 << 30),
]


@pytest.fixture
def setup(shapes):
    def setup(acceptance=0.7, **options):
        options = EngineOptions(model=shapes["8b"], draft_model=shapes["1b"], **options)
        return Setup(options, acceptance)

    return setup


def serve(setup, server, jobs, rate, split="auto"):
    simulation, chance, now, timings = Simulation(setup, server), random.Random(0), 0, []
    simulation.router.split = split
    for job in jobs:
        now += chance.expovariate(rate)
        simulation.clock.at(now, lambda job=job: timings.append(simulation.arrive(job)))
    simulation.clock.run()
    assert not any(worker.scheduler.stats().pages_in_use for worker in simulation.workers)
    assert [timing.tokens for timing in timings] == [job.output for job in jobs]
    return timings


def tpot(timing):
    return (timing.last - timing.first) / (timing.tokens - 1)


def test_one_request_takes_its_steps(setup):
    [timing], cost = (
        serve(setup(), SINGLE, [Job(2000, 101)], 1),
        GPU.step_cost(*setup().held(GPU.kind, "engine").models),
    )
    prompt = GPU.launch_overhead + 2000 * GPU.admission_overhead
    prompt += cost.seconds(StepShape.of([0], [2000]))
    assert timing.ttft == pytest.approx(prompt, rel=0.01)
    assert tpot(timing) == pytest.approx(cost.seconds(StepShape(1, 1, 2050)), rel=0.001)
    assert 15e9 / GPU.bandwidth < tpot(timing) < 1.2 * 15e9 / GPU.bandwidth


def test_a_step_hides_only_as_much_of_an_admission_as_it_lasts(setup):
    def longest_stream(seconds):
        host = replace(GPU, launch_overhead=seconds, admission_overhead=0)
        stream, _ = serve(setup(), replace(SINGLE, engines=(host,)), [Job(9, 400), Job(9, 1)], 1)
        return stream.last - stream.first

    step = GPU.step_cost(*setup().held(GPU.kind, "engine").models).seconds(StepShape(1, 1, 200))
    assert longest_stream(0.9 * step) == pytest.approx(longest_stream(0), abs=1e-4)
    assert longest_stream(5 * step) - longest_stream(0) == pytest.approx(4 * step, rel=0.02)


def test_a_short_prompt_does_not_fill_a_gpu_over_a_long_prefix(setup):
    jobs = [Job(30_000 + own, 1, 30_000, 0) for own in (1, 2, 50, 100, 1000)]
    _, tiny, short, longer, full = (t.ttft for t in serve(setup(), SINGLE, jobs, 0.01))
    assert longer < 1.1 * short and short > 0.4 * full and tiny < 0.6 * short


@pytest.mark.parametrize("server", SERVERS, ids=str)
def test_leaping_over_like_steps_changes_little(setup, server, monkeypatch):
    """The pool is small enough to evict, and to preempt."""
    jobs = random.Random(1).sample(make_workload((600, 900), (20, 90), 512, 6).jobs, 40)

    def means():
        timings = serve(setup(kv_cache_memory_bytes=1 << 29), server, jobs, 4)
        return [statistics.mean(map(figure, timings)) for figure in (tpot, lambda t: t.ttft)]

    leaping = means()
    monkeypatch.setattr(worker, "_LONGEST_LEAP", 1)
    assert leaping == pytest.approx(means(), rel=0.12)


@pytest.mark.parametrize("server", SERVERS[:3:2], ids=str)
@pytest.mark.slow
def test_the_capacity_holds_in_a_long_run(setup, server):
    workload, limits = make_workload((500, 1500), (50, 150)), LatencyLimits(0.5, 0.02)
    rate = Plan(setup(), HARDWARE, workload, limits).evaluate(200, server).rate
    jobs = random.Random(2).sample(workload.jobs, 500)

    def strain(rate):
        timings = serve(setup(), server, jobs, rate)
        first = statistics.quantiles([timing.ttft for timing in timings], n=10)[-1]
        later = statistics.quantiles(map(tpot, timings), n=10)[-1]
        return max(first / limits.ttft, later / limits.tpot)

    assert strain(0.8 * rate) < 1 < strain(1.2 * rate)


def test_a_cpu_that_attends_for_a_gpu_pays_for_each_token_too(setup):
    cpu = replace(CPU, attention_flops=1e9)
    short, long = (serve(setup(), replace(SINGLE, attention=cpu), [Job(n, 1)], 1) for n in (32, 64))
    assert 2 < long[0].ttft / short[0].ttft < 2.6, "by their pairs alone it would be 4"


def test_a_hand_off_costs_its_bytes_over_the_link(setup):
    slow = replace(HARDWARE.link, bandwidth=1e9, shared_memory=False)
    split = replace(SINGLE, prefills=(GPU,), link=slow)
    [here], [there] = (serve(setup(), s, [Job(4097, 2)], 1, "always") for s in (SINGLE, split))
    assert there.ttft - here.ttft == pytest.approx(4096 * 131072 / 1e9, rel=0.05)
    [chosen] = serve(setup(), split, [Job(4097, 2)], 1)
    assert chosen.route.prefill is None


def test_the_host_tier_brings_back_an_evicted_prefix(setup):
    jobs = [Job(4100, 2, 4096, group) for group in (0, 1, 2, 0)]
    small = setup(kv_cache_memory_bytes=1 << 30)
    plain, tier = (serve(small, server, jobs, 0.01) for server in (SINGLE, SERVERS[-1]))
    assert plain[3].ttft > 0.9 * plain[0].ttft > 4 * tier[3].ttft


def test_a_tier_that_is_slower_than_computing_stays_unused(setup):
    slow = replace(CPU, copy_bandwidth=1e6)
    jobs = [Job(4100, 2, 4096, number % 3) for number in range(9)]
    server = replace(SERVERS[-1], engines=(slow,))
    timings = serve(setup(kv_cache_memory_bytes=1 << 30), server, jobs, 1e-5)
    assert timings[-1].ttft < 0.1 * 4096 * 131072 / slow.copy_bandwidth


def test_drafts_pay_by_their_acceptance(setup):
    def pace(server, acceptance, **options):
        return tpot(*serve(setup(acceptance, **options), server, [Job(100, 400)], 1))

    local = replace(SINGLE, drafts_locally=True)
    assert pace(local, 0.9) < pace(local, 0.6) < pace(local, 0) == pace(SINGLE, 0)
    # A drafter elsewhere makes each round wait for the host.
    here, elsewhere = (pace(s, 0.9, draft_tokens=4) for s in (local, replace(SINGLE, draft=GPU)))
    waiting = GPU.launch_overhead / sum(0.9**n for n in range(5))
    assert elsewhere == pytest.approx(here + waiting, rel=0.01)
