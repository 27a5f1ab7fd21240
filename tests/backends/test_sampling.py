"""Every backend's sampler against the definition, restated here in plain Python.

Each check reads the backend's own logits, so that only sampling is under test.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tandem.backends.portable.rows import Row
from tandem.backends.portable.sampler import process
from tandem.backends.sampling import NOT_FINITE, gumbel_noise, noise_key
from tandem.messages import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling
from tests.support.driver import Driver
from tests.support.oracle import random_tokens
from tests.support.tiny import RECIPES, VOCAB, build_tiny

ROWS = 16
WIDE = 20_000
REAL_IDS = 970
"""The rest of the vocabulary is padding."""
TWINS = 485
"""In the `tied_logits` model, ids t and t + TWINS always have the same logit."""

SETTINGS = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=0.7),
    "hot": Sampling(temperature=100.0),
    "top_k": Sampling(temperature=1.0, top_k=5),
    "top_k-1": Sampling(temperature=1.0, top_k=1),
    "top_k-all": Sampling(temperature=1.0, top_k=VOCAB),
    "top_p": Sampling(temperature=1.0, top_p=0.3),
    "top_p-of-top_k": Sampling(temperature=1.0, top_k=20, top_p=0.5),
    "min_p": Sampling(temperature=1.0, min_p=0.4),
    "min_p-1": Sampling(temperature=1.0, min_p=1.0),
    "repetition": Sampling(temperature=0.2, repetition_penalty=3.0, top_k=400),
    "repetition-rewarded": Sampling(repetition_penalty=0.2),
    "presence": Sampling(presence_penalty=-2.0),
    "frequency": Sampling(frequency_penalty=-0.7),
    "window": Sampling(repetition_penalty=0.2, frequency_penalty=-0.7, penalty_window=3),
    "window-of-all": Sampling(presence_penalty=-2.0, penalty_window=1000),
    "bias": Sampling(logit_bias={5: 3.0, 700: 3.0, 990: 100.0}),
    "most-biases": Sampling(
        temperature=0.5, logit_bias={t: t % 7 - 3.0 for t in range(min(VOCAB, MAX_LOGIT_BIASES))}
    ),
    "everything": Sampling(
        temperature=0.8,
        top_k=50,
        top_p=0.9,
        min_p=0.05,
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=0.4,
        logit_bias={3: 4.0, 4: 4.0, 5: -100.0},
    ),
}


def acceptable_tokens(logits, sampling, history, prompt_len, allowed=range(REAL_IDS)):
    """The defined draw, and any other that float32 rounding could excuse. Nearly always one."""
    values = dict(enumerate(logits.tolist()))
    window = history[-sampling.penalty_window :]
    for token in set(window):
        penalty = sampling.repetition_penalty
        values[token] = values[token] / penalty if values[token] > 0 else values[token] * penalty
    for token, count in Counter(
        window if sampling.penalty_window else history[prompt_len:]
    ).items():
        values[token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    for token, bias in sampling.logit_bias.items():
        values[token] += bias
    values = {token: values[token] for token in allowed}
    largest = max(values.values())
    if sampling.temperature == 0:
        best = min(token for token in values if values[token] == largest)
        return {best} | {token for token in values if 0 < largest - values[token] < 1e-6}

    z = {token: (value - largest) / sampling.temperature for token, value in values.items()}
    likeliest = sorted(z, key=z.get, reverse=True)
    if 0 < sampling.top_k < len(z):
        kth = z[likeliest[sampling.top_k - 1]]
        likeliest = [token for token in likeliest if z[token] >= kth]
    total, mass, likelier = sum(math.exp(z[token]) for token in likeliest), 0.0, {}
    for token in likeliest:
        likelier.setdefault(z[token], mass / total)
        mass += math.exp(z[token])
    noise = gumbel_noise(noise_key(sampling), len(history), len(logits)).tolist()
    draws = set()
    for slack in (1 - 1e-5, 1 + 1e-5):
        noisy = {
            token: z[token] + noise[token]
            for token in likeliest
            if (sampling.top_p == 1 or likelier[z[token]] < sampling.top_p * slack)
            and math.exp(z[token]) >= min(sampling.min_p * slack, 1)
        }
        best = max(noisy.values())
        draws |= {token for token in noisy if best - noisy[token] < 1e-4}
    return draws


def mask_of(allowed, vocab=VOCAB):
    words = np.zeros(-(-vocab // 32), np.uint32)
    for token in allowed:
        words[token // 32] |= np.uint32(1 << token % 32)
    return words.view(np.int32)


def generate_and_check(driver, settings, steps=6, allowed=None, resumed=0):
    """Row i samples with `settings[i]`, within `allowed[i]` if given. Returns the new tokens."""
    allowed, real_ids = allowed or {}, driver.limits.sampled_vocab
    driver.free_all_pages()
    prompt_lens = [30 + row for row in range(len(settings))]
    histories = []
    for row, sampling in enumerate(settings):
        history = list(random_tokens(prompt_lens[row], real_ids, seed=row))
        # Few distinct ids, so that the earlier output repeats itself.
        histories.append(history + list(random_tokens(resumed, 10, seed=row)))
        driver.join(row, histories[row], sampling, prompt_len=prompt_lens[row], room=steps)
        driver.forward([(row, 0, len(histories[row]) - 1)])
    # LogitPositions come in another order than rows, so that confusing the two fails.
    order = list(reversed(range(len(settings))))
    vocab = driver.vocab_size
    masks = {pick: mask_of(allowed[r], vocab) for pick, r in enumerate(order) if r in allowed}
    for _ in range(steps):
        places = driver.forward([(row, len(histories[row]) - 1, 1) for row in order])
        logits = driver.logits(places)
        drawn = driver.sample(places, masks).token_ids.tolist()
        for row, row_logits, token in zip(order, logits, drawn, strict=True):
            ids = [t for t in allowed.get(row, range(real_ids)) if t < real_ids]
            assert token in acceptable_tokens(
                row_logits, settings[row], histories[row], prompt_lens[row], ids
            ), f"row {row} at position {len(histories[row])}"
            histories[row].append(token)
    return [history[-steps:] for history in histories]


def seeded(sampling, count=8):
    return [replace(sampling, seed=row // 2, choice=row % 2) for row in range(count)]


def assert_scores(scores, logits, token_ids, top, real_ids=REAL_IDS):
    assert scores.top_ids.shape == scores.top_logprobs.shape == (len(logits), top)
    for pick, (row, token) in enumerate(zip(logits.tolist(), token_ids, strict=True)):
        total = math.log(sum(map(math.exp, row)))
        best = sorted(range(real_ids), key=lambda t, row=row: (-row[t], t))[:top]
        assert scores.logprobs[pick] == pytest.approx(row[token] - total, abs=1e-4)
        assert scores.ranks[pick] == 1 + sum(value > row[token] for value in row[:real_ids])
        assert scores.top_ids[pick].tolist() == best
        expected = [row[t] - total for t in best]
        assert scores.top_logprobs[pick].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def driver(device, tiny_model):
    return Driver(tiny_model("llama"), device, rows=ROWS, sampled_vocab=REAL_IDS)


@pytest.fixture(scope="module")
def tied_logits(device, tmp_path_factory):
    model = build_tiny(RECIPES["llama"])
    head = model.get_output_embeddings().weight.data
    head[TWINS:REAL_IDS] = head[:TWINS]
    folder = tmp_path_factory.mktemp("twins")
    model.save_pretrained(folder)
    return Driver(folder, device, rows=ROWS, sampled_vocab=REAL_IDS)


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting(driver, name):
    generate_and_check(driver, seeded(SETTINGS[name]))


@pytest.mark.parametrize("weight", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_one_nan_weight_is_found_under_any_setting_and_mask(device, tmp_path, weight):
    model = build_tiny(RECIPES["llama"])
    model.get_parameter(weight).data[7, 3] = math.nan
    model.save_pretrained(tmp_path)
    driver = Driver(tmp_path, device, rows=ROWS, sampled_vocab=REAL_IDS)
    for row, sampling in enumerate(settings := list(SETTINGS.values())[::2]):
        driver.join(row, [5, 6], sampling, room=2)
    # The second step reads what the first left in the rows.
    for start, count, masks in (
        (0, 2, {}),
        (2, 1, dict.fromkeys(range(len(settings)), mask_of([9]))),
    ):
        places = driver.forward([(row, start, count) for row in range(len(settings))])
        last = [place for place in places if place[1] == start + count - 1]
        assert driver.sample(last, masks).token_ids.tolist() == [NOT_FINITE] * len(settings)


def test_unlike_settings_in_one_step(driver):
    generate_and_check(driver, list(SETTINGS.values())[-ROWS:])


@pytest.mark.parametrize("name", ["presence", "frequency", "repetition-rewarded", "everything"])
def test_penalties_count_output_from_before_a_preemption(driver, name):
    generate_and_check(driver, seeded(SETTINGS[name]), resumed=12)


def test_a_row_forgets_its_last_request(driver):
    before = generate_and_check(driver, seeded(SETTINGS["temperature"]))
    generate_and_check(driver, seeded(SETTINGS["everything"]), resumed=12)
    assert generate_and_check(driver, seeded(SETTINGS["temperature"])) == before


@pytest.mark.parametrize("name", ["greedy", "hot", "top_k", "top_p", "min_p", "everything"])
def test_masks(driver, name):
    allowed = {0: [31], 1: [0, 32, 63, 969], 3: range(0, VOCAB, 3), 4: [500, 990], 6: range(40)}
    tokens = generate_and_check(driver, seeded(SETTINGS[name]), allowed=allowed)
    assert set(tokens[0]) == {31} and set(tokens[4]) == {500}


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=1e-8), Sampling(temperature=1e-45), Sampling(temperature=1, top_p=1e-9)],
    ids=["temperature-1e-8", "temperature-1e-45", "top_p-1e-9"],
)
def test_tiny_values_give_the_greedy_answer(driver, sampling):
    greedy = generate_and_check(driver, seeded(Sampling()))
    assert generate_and_check(driver, seeded(sampling)) == greedy


def test_greedy_ties_go_to_the_lowest_id(tied_logits):
    assert np.max(generate_and_check(tied_logits, seeded(Sampling()))) < TWINS


@pytest.mark.parametrize(
    "sampling",
    [SETTINGS["top_k-1"], SETTINGS["min_p-1"], Sampling(temperature=1.0, top_p=1e-6)],
    ids=["top_k", "min_p", "top_p"],
)
def test_filters_keep_every_tied_token(tied_logits, sampling):
    tokens = generate_and_check(tied_logits, seeded(sampling))
    assert np.min(tokens) < TWINS <= np.max(tokens)


def test_a_sampled_token_is_the_next_steps_input(driver):
    prompt = random_tokens(20, VOCAB)
    driver.free_all_pages()
    driver.join(2, prompt, SETTINGS["hot"], room=20)
    waits = []
    for start, count in [(0, 20), *((at, 1) for at in range(20, 38))]:
        wanted = driver.wanted(driver.forward([(2, start, count)])[-1:])
        waits.append(driver.program.sample(wanted, {}, None))
        # As the engine does: collect a step only once the next ones are under way.
        if len(waits) >= driver.backend.steps_in_flight:
            prompt += (int(waits.pop(0)().token_ids[0]),)
    prompt += tuple(int(wait().token_ids[0]) for wait in waits)
    continued = driver.logits(driver.forward([(2, 38, 1)]))
    given = driver.sequence_logits(prompt, [20, *[1] * 19], row=5)
    np.testing.assert_array_equal(continued[0], given[-1])


def test_a_step_with_no_picks(driver):
    driver.free_all_pages()
    driver.join(0, random_tokens(20, VOCAB))
    driver.forward([(0, 0, 10)])
    assert len(driver.sample([]).token_ids) == 0


@pytest.mark.parametrize("top", [0, 1, MAX_TOP_LOGPROBS])
def test_scores_of_sampled_tokens_ignore_the_settings(tied_logits, top):
    driver = tied_logits
    driver.free_all_pages()
    settings = [SETTINGS[name] for name in ("greedy", "hot", "bias", "everything")]
    for row, sampling in enumerate(settings):
        driver.join(row, random_tokens(9, VOCAB, seed=row), sampling, prompt_len=4, room=1)
    driver.forward([(row, 0, 9) for row in range(4)])
    places = [(row, 8) for row in range(4)]
    logits = driver.logits(places)
    sampled = driver.sample(places, {1: mask_of([7, 8])}, top)
    assert_scores(sampled.scores, logits, sampled.token_ids.tolist(), top)


def test_processed_logits_are_those_that_were_drawn_from(tied_logits):
    driver, settings = tied_logits, [*list(SETTINGS.values())[: ROWS - 1], SETTINGS["everything"]]
    driver.free_all_pages()
    history = random_tokens(9, 12)
    for row, sampling in enumerate(settings):
        driver.join(row, history, sampling, prompt_len=4, room=1)
    places = [(row, 8) for row in range(len(settings))]
    driver.forward([(row, 0, 9) for row, _ in places])
    raw, allowed = driver.logits(places), range(3, REAL_IDS, 2)
    numbers, masks = list(range(len(places))), {4: mask_of(allowed), 7: mask_of(allowed)}
    sampled = driver.program.sample(driver.wanted(places), masks, 0, numbers[:2] + numbers[3:])()
    scored = driver.program.scored_logits(numbers)()[:, :VOCAB]
    np.testing.assert_array_equal(scored[2], raw[2])
    for row in numbers[:2] + numbers[3:]:
        own = Row(np.array(history), None, 4, settings[row])
        process(raw[row], own, len(history), masks.get(row), REAL_IDS)
        np.testing.assert_allclose(scored[row], raw[row], atol=1e-4)
        logprob = raw[row, sampled.token_ids[row]] - np.logaddexp.reduce(raw[row])
        assert sampled.scores.logprobs[row] == pytest.approx(logprob, abs=1e-3)
    assert np.isfinite(scored[3]).sum() == 6  # The fifth likeliest has a twin.


def test_filters_that_keep_few_or_most_of_a_wide_vocabulary(device, tmp_path):
    build_tiny(replace(RECIPES["llama"], options={"vocab_size": WIDE})).save_pretrained(tmp_path)
    driver, history = Driver(tmp_path, device, rows=4), [5, 6]
    filters = {"top_k": 15_000}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 9000, "top_p": 0.6}
    settings = [Sampling(temperature=2.0, **each) for each in filters]
    for row, sampling in enumerate(settings):
        driver.join(row, history, sampling, room=1)
    places = driver.forward([(row, 0, 2) for row in range(4)])[1::2]
    raw = driver.logits(places)
    driver.program.sample(driver.wanted(places), {}, 0, range(4))()
    found = np.isfinite(driver.program.scored_logits([0, 1, 2, 3])()).sum(1)
    for logits, sampling in zip(raw, settings, strict=True):
        process(logits, Row(np.array(history), None, 2, sampling), 2, None, WIDE)
    assert found[:2].tolist() == [15_000, 50]
    np.testing.assert_allclose(found, np.isfinite(raw).sum(1), atol=1)


@pytest.mark.parametrize("top", [0, 5])
def test_scores_of_prompt_tokens(driver, top):
    driver.free_all_pages()
    prompts = {3: random_tokens(25, REAL_IDS), 1: random_tokens(12, REAL_IDS, seed=1)}
    for row, prompt in prompts.items():
        driver.join(row, prompt, SETTINGS["everything"])
    places = driver.forward([(3, 0, 24), (1, 0, 11)])
    for first in range(0, len(places), ROWS):
        some = places[first : first + ROWS]
        following = [prompts[row][at + 1] for row, at in some]
        assert_scores(driver.score(some, top), driver.logits(some), following, top)


def test_a_real_vocabulary(device, real_model):
    driver = Driver(real_model, device, sampled_vocab=49_001, pages=32)
    names = ["greedy", "hot", "top_k", "top_p", "min_p", "everything"]
    settings = [SETTINGS[name] for name in names]
    generate_and_check(driver, settings, steps=2, allowed={2: range(40_000, 49_152, 7)})
    prompt = random_tokens(4, 49_001)
    driver.join(7, prompt)
    places = driver.forward([(7, 0, 3)])
    assert_scores(driver.score(places, 20), driver.logits(places), prompt[1:], 20, 49_001)
