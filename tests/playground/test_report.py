"""`logitd perplexity --html`."""

import json
import math
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from logitd._reports.perplexity import page as report_page
from logitd._scoring.totals import Tally
from tests.playground.support import (
    MARKUP,
    Panel,
    assert_no_markup_got_in,
    assert_reads_left_to_right,
    clusters,
    spelled,
    summed_bits,
)

TEXT = f"\nThe keeper  said “né” 🙂👩‍👩‍👧x\u0301\r\n</div>{MARKUP} &amp; left."
FILE = "<script>alert(3)<.txt"


@pytest.fixture(scope="module")
def report(browser, model, tmp_path_factory):
    """The page's address, and the figures that the same run printed."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "first.jsonl").write_text(json.dumps({"id": MARKUP, "text": TEXT}))
    (folder / FILE).write_text("The sea is calm")
    (folder / "broken.jsonl").write_text(json.dumps({"text": 7}))
    files = ["first.jsonl", FILE, "broken.jsonl"]
    command = [sys.executable, "-m", "logitd", "perplexity", *files, "--json"]
    flags = ["--html", "out.html", "--model", model, "--threads", "1", "--cache-memory", "64MB"]
    done = subprocess.run([*command, *flags], cwd=folder, stdout=subprocess.PIPE)
    assert done.returncode == 1
    return (folder / "out.html").as_uri(), json.loads(done.stdout)


def test_it_is_one_file_that_keeps_text_as_text(page, report, requested):
    page.goto(report[0])
    assert page.locator(".passage").all_text_contents() == [TEXT, "The sea is calm"]
    first, second = page.locator("h2").all_text_contents()
    assert MARKUP in first
    assert FILE in second
    assert_no_markup_got_in(page)
    assert [request.url for request in requested] == [report[0]]


def test_it_has_the_figures_of_the_run(page, report):
    address, figures = report
    page.goto(address)
    tallies = [figures, *figures["documents"][:2]]
    for listing, tally in zip(page.locator("dl:not(.terms)").all(), tallies, strict=True):
        assert listing.locator("dd").all_text_contents()[:3] == [
            str(tally["tokens"]),
            f"{tally['logprob']:,.3f}",
            f"{tally['perplexity']:,.3f}",
        ]


def test_the_figures_are_explained(page, report):
    page.goto(report[0])
    _, *names = page.locator("dl").first.locator("dt").all_text_contents()
    expect(page.locator(".terms dt")).to_have_text(names)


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
    Panel(page, url, "scoring").run()
    playground = legend()
    page.goto(report[0])
    assert legend() == playground
    assert len({shade for _, shade, _ in playground}) == 5


def scores(api, text):
    body = {"prompt": text, "add_bos": True, "echo": True, "max_tokens": 0, "logprobs": 0}
    scored = api("/v1/completions", **body)["choices"][0]["logprobs"]
    return scored["tokens"][1:], scored["token_logprobs"][1:]


def test_a_characters_tokens_are_one_whole(page, report, api):
    names, logprobs = scores(api, TEXT)
    page.goto(report[0])
    tokens = page.locator(".passage").first.locator(".token")
    assert {"é", "🙂", "👩‍👩‍👧", "x\u0301"} <= set(tokens.all_text_contents())
    bits = tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--bits'))")
    assert bits == pytest.approx(summed_bits(names, logprobs), abs=0.006)
    popup = tokens.filter(has_text="🙂").get_attribute("data-top")
    assert all(rf"\x{byte:02x}" in popup for byte in "🙂".encode())


def test_surprises_are_in_bits_and_lead_to_their_places(page, report, api):
    names, logprobs = scores(api, TEXT)
    bits = summed_bits(names, logprobs)
    places = sorted(range(len(clusters(names))), key=lambda place: -bits[place])[:10]
    page.goto(report[0])
    section = page.locator("section").first
    section.get_by_text("most surprising").click()
    expect(section.locator("td.number")).to_have_text([f"{bits[place]:.1f}" for place in places])
    found = section.evaluate("""section => [...section.querySelectorAll('td a')].map(link =>
        [...section.querySelectorAll('.token')].indexOf(document.querySelector(link.hash)))""")
    assert found == places

    section.get_by_role("link").last.press("Enter")
    target = page.locator(".token:target")
    expect(target).to_be_in_viewport()
    expect(target).to_have_css("outline-style", "solid")


def test_on_a_phone_tokens_stay_whole(page, report):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(report[0])
    page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
    lines = page.locator("td code").evaluate_all("""all => all.map(code => {
        const range = new Range();
        range.selectNodeContents(code);
        return [code.textContent.length, new Set([...range.getClientRects()].map(r => r.top)).size];
    })""")
    assert {count for length, count in lines if length <= 12} == {1}
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_document_that_failed_is_named(page, report):
    address, figures = report
    page.goto(address)
    error = figures["documents"][2]["error"]
    expect(page.locator(".error li")).to_have_text(f"broken.jsonl:1: {error}")


@pytest.mark.parametrize("name", ["مرحبا", "שלום"])
def test_a_right_to_left_name_leaves_its_error_in_order(page, tmp_path, name):
    file = tmp_path / "report.html"
    parts = report_page("model", Tally(), [], [(name, "700 tokens are too many")], [])
    file.write_text("".join(parts), encoding="utf-8")
    page.goto(file.as_uri())
    assert_reads_left_to_right(page.locator(".error li"), name, ":", "700", "tokens")


def test_failures_and_warnings_are_named_as_text(page, tmp_path):
    file = tmp_path / "report.html"
    parts = report_page("model", Tally(), [], [(FILE, MARKUP)], [{"message": f"Odd: {MARKUP}"}])
    file.write_text("".join(parts), encoding="utf-8")
    page.goto(file.as_uri())
    expect(page.locator(".error li")).to_have_text(f"{FILE}: {MARKUP}")
    expect(page.locator(".warning")).to_have_text(f"Odd: {MARKUP}")
    assert_no_markup_got_in(page)
