"""Drafts must not break a grammar or pass a stop: every answer equals the one without them."""

import pytest

from tests.server.launch import Server

COUNTING = "one two three four five six. " * 4 + "one two"
RECORDS = '{"a": 1, "b": 22}\n' * 4
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "maximum": 9}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
REQUESTS = [
    {"prompt": RECORDS, "guided_json": SCHEMA, "max_tokens": 30},
    {"prompt": COUNTING, "stop": "ve si", "max_tokens": 30},
    {"prompt": COUNTING, "stop_token_ids": [30], "max_tokens": 30},
    {"prompt": COUNTING, "n": 2, "temperature": 0.9, "seed": 2, "max_tokens": 12},
    *({"prompt": COUNTING, "max_tokens": length} for length in range(1, 9)),
]


@pytest.fixture(scope="module")
def servers(real_model):
    drafts = ["--draft-model", "ngram", "--draft-tokens", "4"]
    with (
        Server(real_model, "-q", "q8_0") as plain,
        Server(real_model, "-q", "q8_0", *drafts) as fast,
    ):
        yield plain, fast


def test_answers_equal_those_without_drafts_and_acceptance_is_reported(servers):
    _, fast = servers
    drafted = accepted = 0
    for request in REQUESTS:
        without, with_drafts = (server.complete(**request, logprobs=2) for server in servers)
        assert with_drafts["choices"] == without["choices"], request
        assert with_drafts["usage"] == without["usage"], request
        assert "draft_n" not in without["timings"]
        drafted += with_drafts["timings"].get("draft_n", 0)
        accepted += with_drafts["timings"].get("draft_n_accepted", 0)
    fast.wait_until_idle()
    assert 0 < accepted < drafted
    # The engine may run a step further before it hears of a stop string.
    assert fast.metric("vllm:spec_decode_num_draft_tokens_total") >= drafted
    assert fast.metric("vllm:spec_decode_num_accepted_tokens_total") >= accepted
