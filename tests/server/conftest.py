import pytest

from tests.server.launch import Server
from tests.text.templates import HERMES


@pytest.fixture(scope="session")
def _real_server(real_model):
    with Server(real_model, "--max-num-batched-tokens", "128") as server:
        yield server


@pytest.fixture
def server(_real_server):
    """Real weights. After each test no request is left, no page is held and nothing crashed."""
    yield _real_server
    _real_server.wait_until_idle()
    assert "Traceback" not in _real_server.log


@pytest.fixture(scope="session")
def _scripted_server(real_model):
    flags = ["--chat-template", HERMES, "--max-num-seqs", "2", "--max-queued-requests", "2"]
    with Server(real_model, *flags, module="tests.server.scripted") as server:
        yield server


@pytest.fixture
def scripted(_scripted_server):
    """Says what the prompt has between « and », under a template with tools and reasoning."""
    yield _scripted_server
    _scripted_server.wait_until_idle()
    assert "Traceback" not in _scripted_server.log
