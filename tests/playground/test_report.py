"""`logitd perplexity --html`."""

import json
import math
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, spelled

TEXT = f"\nThe keeper  said “né” 🙂\r\n</div>{MARKUP} &amp; left."
FILE = "<script>alert(3)<.txt"


@pytest.fixture(scope="module")
def report(browser, model, tmp_path_factory):
    """The page's address, and the figures that the same run printed."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "first.jsonl").write_text(json.dumps({"id": MARKUP, "text": TEXT}))
    (folder / FILE).write_text("The sea is calm")
    command = [sys.executable, "-m", "logitd", "perplexity", "first.jsonl", FILE, "--json"]
    flags = ["--html", "out.html", "--model", model, "--threads", "1", "--cache-memory", "64MB"]
    printed = subprocess.check_output([*command, *flags], cwd=folder)
    return (folder / "out.html").as_uri(), json.loads(printed)


def test_it_is_one_file_that_keeps_text_as_text(page, report):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(report[0])
    assert page.locator(".passage").all_text_contents() == [TEXT, "The sea is calm"]
    first, second = page.locator("h2").all_text_contents()
    assert MARKUP in first
    assert FILE in second
    assert_no_markup_got_in(page)
    assert requested == [report[0]]


def test_it_has_the_figures_of_the_run(page, report):
    address, figures = report
    page.goto(address)
    tallies = [figures, *figures["documents"]]
    for listing, tally in zip(page.locator("dl").all(), tallies, strict=True):
        assert listing.locator("dd").all_text_contents()[:3] == [
            str(tally["tokens"]),
            f"{tally['logprob']:,.3f}",
            f"{tally['perplexity']:,.3f}",
        ]


def test_tokens_show_their_surprisal_and_alternatives(page, report, api):
    body = {"prompt": "The sea is calm", "add_bos": True, "echo": True, "max_tokens": 0}
    expected = api("/v1/completions", logprobs=5, **body)["choices"][0]["logprobs"]
    logprobs = expected["token_logprobs"][1:]
    page.goto(report[0])
    section = page.locator("section").last
    tokens = section.locator(".token")
    bits = tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--bits'))")
    assert bits == pytest.approx([-value / math.log(2) for value in logprobs], abs=0.006)

    tokens.last.hover()
    popup = tokens.last.evaluate("token => getComputedStyle(token, '::after').content")
    words = [name for name in expected["top_logprobs"][-1] if name.strip().isalpha()]
    assert len(words) > 1
    assert all(f"%  {spelled(word)}" in popup for word in words)

    section.get_by_text("most surprising").click()
    least_likely = expected["tokens"][1 + logprobs.index(min(logprobs))]
    expect(section.locator("tbody code").first).to_have_text(spelled(least_likely))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_its_shades_are_the_playgrounds(page, url, report, scheme):
    def legend():
        return page.locator(".legend:visible .token").evaluate_all("""all => all.map(token => {
            const { backgroundColor, borderBottom } = getComputedStyle(token);
            return [token.textContent, backgroundColor, borderBottom];
        })""")

    page.emulate_media(color_scheme=scheme)
    Panel(page, url, "scoring")
    playground = legend()
    page.goto(report[0])
    assert legend() == playground
    assert len({shade for _, shade, _ in playground}) == 5
