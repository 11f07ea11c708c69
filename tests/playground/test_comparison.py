"""`logitd compare --html`."""

import math
from pathlib import Path

import pytest

from tests.batch.conftest import cli  # noqa: F401
from tests.batch.support import write
from tests.compare.support import with_noise
from tests.playground.support import MARKUP, assert_no_markup_got_in, assert_reads_left_to_right

TEXT = f"The  né 🙂\r\n</div>{MARKUP} &amp;"
NAME = "<img src=x onerror=alert(4)>"


@pytest.fixture
def report(cli, model):  # noqa: F811
    write("in.jsonl", [{"id": MARKUP, "text": TEXT}, {"text": "calm"}, {"id": NAME, "text": 7}])
    candidates = with_noise(model, Path("slight"), 1e-3), with_noise(model, Path(NAME), 0.05), model
    flags = [flag for candidate in candidates for flag in ("--against", candidate)]
    finished = cli("compare", "in.jsonl", "--model", model, *flags, "--json", "--html", "out.html")
    assert finished.status == 1
    return Path("out.html").resolve().as_uri(), finished.results[0]["candidates"]


def test_it_is_one_file_with_the_figures_and_text_as_text(page, report, requested):
    address, (slight, heavy, _) = report
    page.goto(address)
    assert_no_markup_got_in(page)
    assert [request.url for request in requested] == [address]
    assert NAME in page.locator(".error").text_content()

    means = page.locator('[data-heading="mean KL"]').all_text_contents()[1:]
    expected = [slight["kl"]["mean"], heavy["kl"]["mean"], 0]
    assert list(map(float, means)) == pytest.approx(expected, rel=0.005)

    # Read each mean back from the plot, by its axis.
    plot = page.locator("#kl-against-size")
    ticks = plot.locator('text[dx="-6"]').evaluate_all(
        "all => all.map(t => [+t.textContent, t.y.baseVal[0].value - 4])"
    )
    (zero, floor), (low, y_low), *_, (high, y_high) = ticks
    heights = plot.locator("circle").evaluate_all("all => all.map(c => c.cy.baseVal.value)")
    read = [low * math.pow(high / low, (y - y_low) / (y_high - y_low)) for y in heights[:2]]
    assert read == pytest.approx(expected[:2], rel=0.02)
    assert (zero, floor) == (0, heights[2])
    assert page.locator("#spread-of-kl .point").count() == 3

    section = page.locator("#candidate-2")
    assert NAME in section.locator("h2").text_content()
    assert sorted(section.locator(".passage").all_text_contents()) == [TEXT, "calm"]
    assert f"KL {heavy['kl']['max']:#.3g} at" in section.locator("figcaption").first.text_content()
    peak = section.locator("[data-peak]").first
    assert peak.evaluate("t => +t.style.getPropertyValue('--bits')") == 13
    peak.hover()
    assert "candidate" in peak.evaluate("t => getComputedStyle(t, '::after').content")
    assert page.locator("#candidate-3 .passage").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_every_column_is_explained(page, report):
    page.goto(report[0])
    terms = page.locator(".terms dt").all_text_contents()
    headings = page.locator(".figures thead .number").all_text_contents()
    assert {name for term in terms for name in term.split(", ")} == {"KL", *headings}


@pytest.mark.parametrize("word", ["مرحبا", "שלום"])
def test_right_to_left_text_leaves_the_figures_in_order(page, cli, model, word):  # noqa: F811
    write("in.jsonl", [{"id": word, "text": word}])
    candidate = with_noise(model, Path("b"), 0.05)
    cli("compare", "in.jsonl", "--model", model, "--against", candidate, "--html", "out.html")
    page.goto(Path("out.html").resolve().as_uri())
    caption = page.locator(".departure figcaption")
    # Whichever tokens these random models expect, a real one may expect such a word.
    caption.locator("code").evaluate_all(
        "(all, word) => all.forEach(c => c.textContent = word)", word
    )
    expectation = word, "(", "%", ")"
    assert_reads_left_to_right(caption, word, ", token", word, "The", *expectation, *expectation)
