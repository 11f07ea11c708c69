"""Steer's masked odds beside the true ones."""

import math
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.playground.network import Network
from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, assert_shows

PROMPT = "The sea"
SEARCH = '"enumerate"'
# Each digit is a token, and no token holds one with more.
LANGUAGE = ["50", "65", "66", "67", "7"]
PATTERN = "|".join(LANGUAGE)


@pytest.fixture
def steering(page, url):
    panel = Panel(page, url, "steering")
    panel.fill(prompt=PROMPT, kind="regex", regex=PATTERN)
    return panel


@pytest.fixture
def odds(page, url, steering):
    return Panel(page, url, "comparing")


def table(panel):
    cells = panel.root.locator("tbody :is(th, td)").all_text_contents()
    return {cells[i]: cells[i + 1 : i + 3] for i in range(0, len(cells), 3)}


def worked_out(api, texts, allowed, chat=False):
    """Each text's chance under a mask that allows `allowed(prefix)` next, and under the model."""
    given = {"messages": [{"role": "user", "content": PROMPT}]} if chat else {"prompt": PROMPT}
    ids = api("/tokenize", **given)["tokens"]
    paths = sorted({t[:i] + c for t in texts for i in range(len(t)) for c in allowed(t[:i])})
    choices = api("/v1/loglikelihood", prompt=ids, continuations=paths)["choices"]
    assert [choice["tokens"] for choice in choices] == list(map(list, paths))
    chance = {choice["text"]: math.exp(choice["logprob"]) for choice in choices}

    def step(text, i):
        return chance[text[: i + 1]] / sum(chance[text[:i] + c] for c in allowed(text[:i]))

    masked = {text: math.prod(step(text, i) for i in range(len(text))) for text in texts}
    return masked, {text: chance[text] for text in texts}


def following(prefix):
    return {text[len(prefix)] for text in LANGUAGE if text.startswith(prefix)}


def assert_are_shares(cells, weights):
    for text, weight in weights.items():
        assert_shows(cells[text], math.log(weight / sum(weights.values())))


def column(panel, index):
    return {text: cells[index] for text, cells in table(panel).items()}


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_small_language_is_weighed_whole(steering, odds, api, chat):
    steering.fill(chat=chat)
    odds.run()
    masked, exact = worked_out(api, LANGUAGE, following, chat)
    shown = {text: float(cell.strip("%")) / 100 for text, cell in column(odds, 0).items()}
    assert shown == pytest.approx(masked, abs=0.007)
    assert_are_shares(column(odds, 1), exact)
    total = sum(exact.values())
    favoured = max(LANGUAGE, key=lambda text: masked[text] - exact[text] / total)
    expect(odds.why).to_contain_text(f"The mask gives {favoured} ")
    expect(odds.root).to_contain_text("100,000 draws")
    expect(odds.root).to_contain_text("5 texts, and proved the list")
    assert odds.sent()["enumerate"]

    steering.fill(temperature=2)
    expect(odds.outdated).to_be_empty()
    steering.fill(regex="5")
    expect(odds.outdated).to_contain_text("before you edited it")
    odds.run()
    expect(odds.why).to_contain_text("no clear bias")


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_wide_language_is_compared_among_a_few_texts_with_little_work(
    steering, odds, api, requested, chat
):
    steering.fill(regex="[5-8]{12}", chat=chat)
    requested.clear()
    odds.run()
    bodies = [request.post_data_json for request in requested if request.post_data]
    assert sum(body.get("n", 0) for body in bodies) < 200
    texts = list(table(odds))
    assert len(texts) == 8
    masked, exact = worked_out(api, texts, lambda _: "5678", chat)
    assert_are_shares(column(odds, 0), masked)
    assert_are_shares(column(odds, 1), exact)
    expect(odds.why).to_contain_text("Among these texts alone")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({'"proven":true': '"proven":false,"unexplored":1e-15'}, "no proof.*could add <0.001%"),
        ({'"proven":true': '"proven":false,"unexplored":0.5'}, "could not all be weighed"),
        ({'"proven":true': '"proven":false,"unexplored":null'}, "could not all be weighed"),
    ],
)
def test_what_a_search_left_unexplored_is_told(page, odds, changes, words):
    Network(page).change(SEARCH, changes)
    odds.run()
    expect(odds.root.locator(".notes")).to_contain_text(re.compile(words))


def test_an_engine_that_cannot_search_weighs_the_drawn_texts(page, odds, api):
    Network(page).refuse(SEARCH, 501, code="unsupported", param="enumerate", message="No.")
    odds.run()
    assert_are_shares(column(odds, 1), worked_out(api, LANGUAGE, following)[1])


def test_spellings_of_one_text_are_summed_and_texts_stay_text(page, steering, odds, api):
    page.set_viewport_size({"width": 320, "height": 640})
    pattern = f"t?h?e|{re.escape(MARKUP)}"
    steering.fill(regex=pattern)
    odds.run()
    body = {"prompt": PROMPT, "regex": pattern, "max_tokens": 64, "seed": 1}
    choices = api("/v1/completions", n=100_000, aggregate=True, **body)["choices"]
    counts = Counter()
    for choice in choices:
        counts[choice["text"]] += choice["count"]
    assert len(choices) > len(counts)
    assert MARKUP in counts
    assert_are_shares(column(odds, 0), counts)
    assert_no_markup_got_in(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_stop_keeps_the_masks_odds(page, odds):
    network = Network(page)
    network.hold(SEARCH)
    odds.start()
    network.wait_until_held()
    odds.button("Stop").click()
    expect(odds.why).to_contain_text("the mask’s odds alone")
    assert column(odds, 1) == dict.fromkeys(LANGUAGE, "–")


def test_it_says_why_it_cannot_compare(steering, odds):
    for values, message in [
        ({"regex": "[5-8]{40}", "max_tokens": 12}, "ended within 12 tokens"),
        ({"kind": "sampler_wasm"}, "no set of valid texts"),
        ({"kind": "regex", "regex": "(a"}, "400"),
    ]:
        steering.fill(**values)
        odds.run()
        expect(odds.error).to_contain_text(message)
    expect(steering.field("regex")).to_have_attribute("aria-invalid", "true")


def test_the_example_fills_the_form_above_and_runs_both(steering, odds):
    odds.button("Example").click()
    odds.wait()
    steering.wait()
    assert steering.text.startswith("The theory of relativity was developed by ")
    assert "␣Albert Camus" in table(odds)
    expect(steering.root.locator("[aria-invalid=true]")).to_have_count(0)
