import os
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

from tests.playground.support import MARKUP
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
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("Chromium is not on PATH. Install it, or set LOGITD_CHROMIUM to its executable.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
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


@pytest.fixture
def page(browser):
    """Fails the test on an uncaught error, an alert, or a breach of the page's security policy."""
    problems = []

    def note_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    page.on("console", note_console)
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    yield page
    context.close()
    assert problems == []
