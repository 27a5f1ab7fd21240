import anthropic
import openai
import pytest
from starlette.datastructures import Headers

from tandem.server.access import check_origin, is_loopback
from tandem.server.errors import ApiError
from tandem.server.options import ServerOptions
from tests.server.launch import MODEL, Server, user

FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def guarded(real_model):
    flags = ["--api_key", "first", "second", "--allowed-origins", f'["{FRIEND}"]']
    with Server(real_model, *flags, module="tests.server.scripted", key="second") as server:
        yield server


def test_a_key_is_taken_from_either_header(guarded):
    request = {"model": MODEL, "messages": user("«ok»"), "max_tokens": 9}
    assert guarded.openai.chat.completions.create(**request).choices[0].message.content == "ok"
    assert guarded.anthropic.messages.create(**request).content[0].text == "ok"
    with pytest.raises(openai.AuthenticationError) as raised:
        guarded.openai.with_options(api_key="secon").chat.completions.create(**request)
    assert raised.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.with_options(api_key="wrong").messages.create(**request)


def test_only_health_and_the_page_are_open(guarded):
    described = guarded.http.get("/openapi.json", headers={"x-api-key": "first"}).json()["paths"]
    statuses = {
        path: guarded.http.request(method, path.format(id=MODEL, file="chat.js")).status_code
        for path, methods in described.items()
        for method in methods
    }
    assert {path for path, status in statuses.items() if status != 401} == {
        "/",
        "/health",
        "/static/{file}",
    }
    assert guarded.http.get("/version", headers={"x-api-key": b"\xe9"}).status_code == 401


def test_foreign_pages_are_refused_unless_listed(guarded, scripted):
    def ask(server, origin):
        headers = {"origin": origin, "x-api-key": "first", "content-type": "text/plain"}
        return server.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)

    assert ask(scripted, FRIEND).status_code == ask(guarded, "null").status_code == 403
    assert ask(scripted, scripted.url).status_code == 200
    assert ask(guarded, FRIEND).headers["access-control-allow-origin"] == FRIEND
    preflight = {"origin": FRIEND, "access-control-request-method": "POST"}
    assert guarded.http.options("/v1/completions", headers=preflight).status_code == 200
    refused = scripted.http.options("/v1/completions", headers=preflight)
    assert "access-control-allow-origin" not in refused.headers


def test_a_domain_that_points_at_loopback_is_foreign():
    headers = Headers({"origin": "http://other.example:8000", "host": "other.example:8000"})
    with pytest.raises(ApiError, match="--allowed-origins"):
        check_origin(headers, ServerOptions(model_names=["m"]))
    check_origin(headers, ServerOptions(model_names=["m"], host="0.0.0.0"))


def test_what_counts_as_loopback():
    assert all(map(is_loopback, [ServerOptions.host, "::1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "localhost.example"]))
