"""The web page, in the system's Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.launch import MODEL, Server

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, errors, hosts = browser.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
    yield page
    page.close()
    assert errors == [] and hosts == {"127.0.0.1"}


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_real_answer_its_figures_and_the_engine_view(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text(MODEL)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("6")
    send(page, "What is the capital of France?")
    expect(page.locator(".assistant .text")).to_have_text("The capital of France is Paris")
    figures = re.compile(r"\d+ ms to first token.* tokens/s6 tokens")
    expect(page.locator(".figures")).to_have_text(figures)
    expect(page.locator("#pages .cached").first).to_be_visible()
    expect(page.locator("#hit-rate")).to_contain_text("%")


def test_markup_stays_text(page, scripted):
    page.goto(scripted.url)
    send(page, f"«<think>{MARKUP}</think>{MARKUP} `{MARKUP}`\n```html\n{MARKUP}\n```»")
    expect(page.locator(".assistant:not(.writing) pre")).to_have_text(MARKUP)
    expect(page.locator(".assistant .text p")).to_have_text(f"{MARKUP} {MARKUP}")
    expect(page.locator("details p")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_contain_text(MARKUP)
    assert page.locator("#log img, #log script").count() == 0
    assert page.title() == "Tandem"


def test_stop_ends_the_work_and_errors_are_shown(page, scripted):
    page.goto(scripted.url)
    send(page, "«hang»")
    expect(page.locator("#running")).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped")
    expect(page.locator("#running")).to_have_text("0")
    page.get_by_label("Max tokens").fill("-1")
    send(page, "Hi")
    expect(page.locator(".error")).to_contain_text("max_tokens must be")


def test_it_asks_for_the_api_key(page, real_model):
    with Server(real_model, "--api-key", "secret", module="tests.server.scripted") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#status")).to_have_text("Ready")
        send(page, "«ok»")
        expect(page.locator(".assistant .text")).to_have_text("ok")


def test_draft_acceptance_is_shown(page, real_model):
    with Server(real_model, "--draft-model", "ngram", "--draft-tokens", "4") as server:
        page.goto(server.url)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("7")
        send(page, "The capital of France is Paris. What is the capital of France?")
        expect(page.locator(".figures")).to_contain_text("drafts kept")
        expect(page.locator("#acceptance")).to_have_text(re.compile(r"[1-9]\d*% of [1-9]"))
        expect(page.locator("#drafts")).to_be_visible()
