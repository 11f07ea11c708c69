"""Steer's masked odds beside the true ones."""

import json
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
    return {text: cells[index] for text, cells in panel.odds().items()}


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_small_language_is_weighed_whole(steering, odds, api, chat):
    steering.fill(chat=chat)
    odds.run()
    masked, exact = worked_out(api, LANGUAGE, following, chat)
    shown = {text: float(cell.strip("≈ %")) / 100 for text, cell in column(odds, 0).items()}
    assert shown == pytest.approx(masked, abs=0.007)
    assert_are_shares(column(odds, 1), exact)
    total = sum(exact.values())
    favoured = max(LANGUAGE, key=lambda text: abs(masked[text] - exact[text] / total))
    expect(odds.why).to_contain_text(f"The mask gives {favoured} ")
    expect(odds.root).to_contain_text("100,000 draws")
    expect(odds.root).to_contain_text("A search found 5 texts.")
    assert odds.sent()["enumerate"]

    steering.fill(temperature=2)
    expect(odds.outdated).to_be_empty()
    steering.fill(regex="5")
    expect(odds.outdated).to_contain_text("before you edited it")
    odds.run()
    expect(odds.why).to_contain_text("no clear bias")


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_wide_language_gets_estimates_with_little_work(steering, odds, api, requested, chat):
    steering.fill(regex="[5-8]{12}", chat=chat)
    requested.clear()
    odds.run()
    bodies = [request.post_data_json for request in requested if request.post_data]
    assert bodies[0]["enumerate"]
    assert sum(body["n"] for body in bodies if body.get("aggregate")) < 200
    expect(odds.why).to_contain_text("too many valid texts")
    expect(odds.root.locator("thead")).to_contain_text("estimated among these texts")
    *listed, _ = column(odds, 1).items()
    assert all(cell.startswith("≈") for _, cell in listed)
    assert {column(odds, 0)[text] for text, _ in listed} <= {"1 draw", "not drawn"}

    weighed = {ids_text(api, way) for way in bodies[-1]["continuations"]}
    _, exact = worked_out(api, weighed, lambda _: "5678", chat)
    for text, cell in listed:
        assert_shows(cell, math.log(exact[text] / sum(exact.values())))


def ids_text(api, way):
    return way if isinstance(way, str) else api("/detokenize", tokens=way)["prompt"]


@pytest.mark.parametrize(
    ("share", "basis", "cell"),
    [
        (1e-9, "from a search", r"[\d.]+%"),
        (0.009, "from a search", r"≈ [\d.]+%"),
        (0.5, "estimated among these texts", r"≈ [\d.]+%"),
        (None, "estimated among these texts", r"≈ [\d.]+%"),
    ],
)
def test_what_a_search_left_unexplored_makes_estimates(page, odds, api, share, basis, cell):
    _, exact = worked_out(api, LANGUAGE, following)
    unexplored = json.dumps(share and share * sum(exact.values()))
    changes = {'"proven":true': f'"proven":false,"unexplored":{unexplored}'}
    Network(page).change(SEARCH, changes, lasts=True)
    odds.run()
    expect(odds.root.locator("thead th").last).to_contain_text(basis)
    cells = column(odds, 1)
    assert re.fullmatch(cell, cells["7"])
    assert_shows(cells["7"], math.log(exact["7"] / sum(exact.values())))
    rare = min(exact, key=exact.get)
    assert cells[rare].startswith("up to") == (share == 0.009)


def test_equal_json_is_one_row(steering, odds, api):
    values = [{"a": [1, {}], "b": "x, y: z"}, {"a": [], "b": "x,  y: z"}]
    schema = json.dumps({"anyOf": [schema_of(value) for value in values]})
    steering.fill(kind="json_schema", json_schema=schema, max_tokens=128)
    odds.run()
    assert set(odds.odds()) == {json.dumps(value).replace("  ", "␣␣") for value in values}

    count = int(re.search(r"from (\d+) draws", odds.root.locator("thead").inner_text())[1])
    body = {"prompt": PROMPT, "json_schema": schema, "max_tokens": 128, "seed": 1, "n": count}
    texts = [choice["text"] for choice in api("/v1/completions", **body)["choices"]]
    assert len(set(texts)) > 10
    commonest, times = Counter(json.dumps(json.loads(text)) for text in texts).most_common(1)[0]
    assert_shows(column(odds, 0)[commonest.replace("  ", "␣␣")], math.log(times / count))


def schema_of(value):
    properties = {name: {"const": part} for name, part in value.items()}
    return {"type": "object", "properties": properties, "required": [*value]} | {
        "additionalProperties": False
    }


def test_json_is_told_apart_by_its_value_and_laid_out_as_usual(odds):
    def call(name, text):
        script = "async ([name, text]) => (await import('/static/json.js'))[name](text)"
        return odds.page.evaluate(script, [name, text])

    value = {"a": [1, {}, []], "b": {"c": 'x\\", {\n}'}}
    layouts = [json.dumps(value, separators=(",", ":"))]
    layouts += [json.dumps(value, indent=indent) for indent in (None, 2, 4)]
    assert call("layoutsOf", json.dumps(value, indent="\t")) == layouts
    for first, second, is_equal in [
        ('{"a": 1, "b": "\\n"}', '{ "b":"\\u000a",\n"a":1.0}', True),
        ("9007199254740993", "9007199254740992", False),
        ('"a b"', '"ab"', False),
        ('["1"]', "[1]", False),
    ]:
        assert (call("valueKey", first) == call("valueKey", second)) == is_equal


def test_the_captions_say_what_a_mask_is_and_which_odds_are_true(odds):
    odds.run()
    expect(odds.root.locator(".intro")).to_contain_text("mask: at each step, it rules out")
    headings = ["Masked odds", "True odds"]
    expect(odds.root.locator("thead th")).to_contain_text(headings)
    expect(odds.root.locator("dt:visible")).to_have_text(headings)


def test_an_engine_that_cannot_search_weighs_the_drawn_texts(page, odds, api):
    for search in SEARCH, '"use_beam_search"':
        Network(page).refuse(search, 501, code="unsupported", message="No.")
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


def test_stop_keeps_the_true_odds(page, odds, api):
    network = Network(page)
    network.hold('"aggregate"')
    odds.start()
    network.wait_until_held()
    odds.button("Stop").click()
    expect(odds.why).to_contain_text("did not finish")
    assert column(odds, 0) == dict.fromkeys(LANGUAGE, "–")
    assert_are_shares(column(odds, 1), worked_out(api, LANGUAGE, following)[1])


def test_it_says_why_it_cannot_compare(steering, odds):
    for values, message in [
        ({"regex": "[5-8]{40}", "max_tokens": 12}, "ends within 12 tokens"),
        ({"kind": "sampler_wasm"}, "no set of valid texts"),
        ({"kind": "regex", "regex": "(a"}, "400"),
    ]:
        steering.fill(**values)
        odds.run()
        expect(odds.error).to_contain_text(message)
    expect(steering.field("regex")).to_have_attribute("aria-invalid", "true")


def test_an_error_goes_when_its_cause_does(steering, odds):
    for cause in {"kind": "sampler_wasm"}, {"regex": "(a"}:
        steering.run(**cause)
        odds.run()
        for panel in steering, odds:
            expect(panel.error).to_be_visible()
        steering.fill(seed=1)
        expect(odds.error).to_be_visible()
        steering.fill(kind="regex", regex=PATTERN)
        for panel in steering, odds:
            expect(panel.error).to_be_hidden()
            expect(panel.root).to_contain_text("when the form is ready")
        expect(steering.root.locator("[aria-invalid=true]")).to_have_count(0)


@pytest.mark.usefixtures("own_load")
def test_the_example_leaves_the_form_alone_and_a_reload_compares_again(page, steering, odds):
    def assert_compares(text):
        for reloads in True, False:
            expect(odds.root.locator("tbody")).to_contain_text(text)
            odds.wait()
            expect(odds.outdated).to_be_empty()
            expect(steering.field("prompt")).to_have_value(PROMPT)
            expect(steering.field("regex")).to_have_value(PATTERN)
            if reloads:
                page.reload()

    assert_compares("Albert Camus")
    odds.button("Compare").click()
    assert_compares("65")
    odds.button("Example").click()
    assert_compares("Albert Camus")
    expect(odds.root.locator(".given")).to_contain_text("The theory of relativity")
