import math

import pytest
from playwright.sync_api import expect

from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, assert_shows, spelled

TEXT = "The keeper  said “né”\n\n🙂 to the sea"


@pytest.fixture
def scoring(page, url):
    return Panel(page, url, "scoring")


def scores(api, text):
    reply = api("/v1/completions", prompt=text, echo=True, max_tokens=0, logprobs=8)
    return reply["choices"][0]["logprobs"]


def test_each_token_is_shaded_by_its_surprisal(scoring, api):
    scoring.run(prompt=TEXT)
    expected = scores(api, TEXT)
    assert scoring.text == TEXT
    assert scoring.names == list(map(spelled, expected["tokens"]))
    logprobs = expected["token_logprobs"][1:]
    bits = scoring.tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--bits'))")
    assert bits == pytest.approx([0, *(-value / math.log(2) for value in logprobs)], abs=0.006)
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    expect(scoring.summary).to_contain_text(f"perplexity {perplexity:.2f}")


def test_a_token_shows_its_alternatives_likeliest_first(scoring, api):
    scoring.run(prompt=TEXT)
    scoring.tokens.nth(2).click()
    top = scores(api, TEXT)["top_logprobs"][2]
    table = scoring.table()
    ranked = sorted(top, key=top.get, reverse=True)
    assert list(table) == [*map(spelled, ranked), "all others"]
    for name, logprob in top.items():
        assert_shows(table[spelled(name)][0], logprob)
        assert table[spelled(name)][1] == f"{logprob:.3f}"
    assert_shows(table["all others"][0], math.log(1 - sum(map(math.exp, top.values()))))


@pytest.mark.parametrize("text", ["", "a"])
def test_a_first_token_has_no_score(scoring, text):
    scoring.run(prompt=text)
    expect(scoring.why).to_contain_text("has no score")
    expect(scoring.summary).to_have_text("No token to score")


@pytest.mark.parametrize("space", [" ", ""])
def test_continuations_are_ranked(page, url, api, space):
    ranking = Panel(page, url, "ranking")
    lines = ["a billing dispute", "no", "0", "calm"]
    ranking.run(prompt="The answer is", continuations="\n\n".join(lines), spaced=bool(space))
    given = [space + line for line in lines]
    choices = api("/v1/loglikelihood", prompt="The answer is", continuations=given)["choices"]
    choices.sort(key=lambda choice: -choice["logprob"])
    for row, choice in zip(ranking.root.locator("tbody tr").all(), choices, strict=True):
        _, text, logprob, share = row.locator("th, td").all_text_contents()
        assert (text, logprob) == (choice["text"], f"{choice['logprob']:.3f}")
        assert_shows(share, math.log(choice["probability"]))


def test_markup_stays_text(page, url, scoring):
    scoring.run(prompt=f"<b>a</b>{MARKUP}")
    assert scoring.text == f"<b>a</b>{MARKUP}"
    scoring.tokens.last.click()
    assert MARKUP in scoring.table()
    expect(scoring.why).to_contain_text(MARKUP)

    ranking = Panel(page, url, "ranking")
    ranking.run(continuations=MARKUP)
    expect(ranking.root.locator("tbody th")).to_have_text(MARKUP)
    assert_no_markup_got_in(page)
