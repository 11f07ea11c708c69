import os
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

import logitd
from tests.playground.support import ELSEWHERE, MARKUP
from tests.support.server import running_server
from tests.support.tiny import VOCAB_SIZE, write_byte_level_tokenizer, write_llama

# Without these, Chromium calls home as it starts.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
RESET = """() => {
    if (window.network) Object.assign(network, { rules: [], allowed: 0 });
    for (const form of document.querySelectorAll(".panel > form")) {
        form.reset();
        form.dispatchEvent(new Event("input"));
    }
}"""


def write_tokenizer_with_markup(folder):
    write_byte_level_tokenizer(folder)
    file = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.add_tokens([MARKUP])
    tokenizer.save(file)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A tiny model in which `MARKUP` is one token."""
    folder = tmp_path_factory.mktemp("markup-llama")
    return write_llama(
        folder, write_tokenizer=write_tokenizer_with_markup, vocab_size=VOCAB_SIZE + 1
    )


# Not for the whole session: Playwright holds this thread's event loop, which other tests need.
@pytest.fixture(scope="package")
def browser():
    path = os.environ.get("LOGITD_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("Chromium is not on PATH. Install it, or name it in LOGITD_CHROMIUM.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[*OFFLINE, "--js-flags=--jitless"]
        )
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def url(browser, model):
    with running_server(model) as url:
        yield url


@pytest.fixture(scope="package")
def api(url):
    """Asks the server directly, for what the page should show."""
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield lambda route, **body: client.post(route, json=body).raise_for_status().json()


@pytest.fixture(scope="package")
def lm(model):
    with logitd.load(model, cache_memory="64MB", threads=1) as lm:
        yield lm


@pytest.fixture(scope="package")
def tab(browser):
    """One page for all tests, as loading the playground costs more than most tests do."""
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def requested():
    """The requests that `page` has made."""
    return []


@pytest.fixture
def own_load():
    """For a test that needs a new playground, or leaves more in it than forms and results."""


def unload(tab, url):
    tab.goto(url + ELSEWHERE)
    tab.evaluate("sessionStorage.clear()")


@pytest.fixture
def page(tab, url, requested, request):
    """Fails the test on an uncaught error, an alert, or a breach of the page's security policy."""
    problems = []

    def note_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    listeners = {
        "console": note_console,
        "pageerror": lambda error: problems.append(error),
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
        "request": lambda request: requested.append(request),
    }
    is_alone = "own_load" in request.fixturenames
    failures = request.session.testsfailed
    if is_alone:
        unload(tab, url)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all(behavior="ignoreErrors")
    if is_alone or request.session.testsfailed > failures:
        unload(tab, url)
    else:
        tab.evaluate(RESET)
    tab.emulate_media(color_scheme="light")
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.mouse.move(0, 0)
    assert problems == []
