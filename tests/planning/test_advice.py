"""What a plan recommends."""

import json

import pytest

from tests.engine.test_memory import mixture_in


def rate(option):
    return option["capacity"]["requests_per_second"]


def option_named(result, description):
    return next(option for option in result["options"] if option["description"] == description)


def test_several_devices_hold_fp8_weights_as_one_does(plan, monkeypatch):
    monkeypatch.setattr("tandem.host.usable_cores", lambda: 2)
    one, two, plain = (plan(f"--hardware {flags}") for flags in ("l4 -q fp8", "l4:2 -q fp8", "l4"))
    assert one["weight_bytes"] == two["weight_bytes"] < 0.6 * plain["weight_bytes"]
    assert two["options"][0]["kv_tokens"] == one["options"][0]["kv_tokens"]
    assert rate(two["options"][0]) == pytest.approx(2 * rate(one["options"][0]))


def test_at_a_rate_the_cheapest_that_carries_it_wins(plan, run, shapes):
    flags = "--hardware h100 --hardware l40s --price h100=2.50 --price l40s=1 --rank-by cost"
    assert plan(flags)["options"][0]["description"] == "h100"
    assert plan(f"{flags} --rate 5")["options"][0]["description"] == "h100"
    _, out, _ = run("plan", shapes["8b"], "--max-num-seqs=8", "--rate=0.5", *flags.split())
    assert "Best by cost: single, l40s, at 1.00 an hour." in out and "Per hour" in out


def test_at_a_rate_only_as_many_devices_as_it_needs(plan):
    needed = 2.5 * rate(plan("--hardware l40s")["options"][0])
    best = plan(f"--hardware l40s:8 --price l40s=1 --rank-by cost --rate {needed}")["options"][0]
    assert (best["description"], best["price_per_hour"]) == ("3 l40s", 3)


@pytest.mark.slow
def test_mixed_replicas_carry_about_the_sum_of_their_parts(plan):
    result = plan("--hardware rtx-4090:2 --hardware l40s")
    parts = sum(rate(option_named(result, name)) for name in ("2 rtx-4090", "l40s"))
    assert rate(option_named(result, "2 rtx-4090 + l40s")) == pytest.approx(parts, rel=0.1)


@pytest.mark.slow
def test_where_they_cannot_the_plan_says_why_and_what_would(plan, monkeypatch):
    monkeypatch.setattr("tandem.planning.report._NEAR_THE_SUM", 2)
    notes = plan("--hardware rtx-4090:2 --hardware l40s")["notes"]
    assert any("As separate servers" in note and "to 2 rtx-4090 and" in note for note in notes)


def test_a_context_that_does_not_fit_is_not_recommended(plan, run, shapes):
    result = plan("--hardware rtx-4090 --max-model-len 128K")
    fitting = result["options"][0]["longest_context"]
    assert not result["feasible"] and result["command"] is None and 35_000 < fitting < 50_000
    _, out, _ = run("plan", shapes["8b"], "--hardware=rtx-4090", "--max-model-len=128k")
    assert "the longest context that fits is" in out and "Try --max-model-len" in out
    assert plan(f"--hardware rtx-4090 --max-model-len {fitting}")["feasible"]
    assert any(f"fits is {fitting:,} of" in n for n in plan("--hardware rtx-4090")["notes"])


def test_figures_that_were_not_measured_say_so_in_every_form(run, shapes, tmp_path):
    command = "plan", shapes["1b"], "--hardware=l4", "--max-num-seqs=2"
    table = run(*command, "--report", tmp_path / "page")[1]
    notes = json.loads(run(*command, "--json", "--report", tmp_path / "page")[1])["notes"]
    for text in table, notes[0], (tmp_path / "page").read_text():
        assert "Not measured: l4" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "device"),
    [("rtx-3060 --hardware desktop", "cuda:0+cpu"), ("rtx-3060:2", "cuda:0+cuda:1")],
)
def test_a_model_that_is_too_large_for_a_card_is_spread(plan, flags, device):
    best = plan(f"--hardware {flags}")["options"][0]
    assert best["placement"] == "layers" and f"--device {device} " in best["command"]
    assert best["longest_context"] >= 16384


@pytest.mark.slow
def test_more_experts_on_the_card_are_faster(run, tmp_path):
    def best(*flags):
        hardware = "--hardware=rtx-4080", "--hardware=desktop", "--max-num-seqs=8"
        status, out, err = run("plan", mixture_in(tmp_path), "--json", *hardware, *flags)
        assert status == 0, err
        return json.loads(out)["options"][0]

    chosen, fixed = best(), best("--gpu-experts=0")
    assert chosen["placement"] == fixed["placement"] == "host experts"
    assert fixed["description"] == "rtx-4080 + desktop for 100%"
    assert "--gpu-experts 0" in fixed["command"] and rate(chosen) > 1.2 * rate(fixed)


@pytest.mark.slow
def test_a_mixture_that_only_just_fits_is_planned_as_it_would_start(run, tmp_path):
    def placements(*flags):
        hardware = "--hardware=rtx-4090", "--hardware=desktop", "--max-num-seqs=8"
        flags = "--gpu-memory-utilization=0.925", *hardware, *flags
        status, out, err = run("plan", mixture_in(tmp_path), "--json", *flags)
        assert status == 0, err
        options = json.loads(out)["options"]
        return {o["description"]: o["longest_context"] for o in options if o["capacity"]}

    assert 4096 < placements("--gpu-experts=1")["rtx-4090"] < 8192
    [(best, context), *others] = placements().items()
    assert best.startswith("rtx-4090 + desktop for") and "rtx-4090" not in dict(others)
    assert 16384 <= context < 16384 + 4096  # The room of two experts.
