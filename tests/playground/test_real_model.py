"""The default model, on inputs where a tiny random one would show nothing."""

import csv
import itertools
import json
import math
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.playground.support import Panel, assert_shows
from tests.support.reference import SMOLLM2
from tests.support.server import running_server

PARAGRAPH = "The old man the boats. He said: “né, 🙂”\n\nWhile she dressed the baby slept."


@pytest.fixture(scope="module")
def smol(browser):
    with running_server(SMOLLM2) as url:
        yield url


@pytest.fixture
def post(page, smol):
    return lambda route, **body: page.request.post(smol + route, data=body).json()


def test_the_untouched_score_is_the_untouched_commands(page, smol, tmp_path):
    (tmp_path / "text.txt").write_text(PARAGRAPH, encoding="utf-8")
    command = [sys.executable, "-m", "logitd", "score", "text.txt", "--by", "word", "-o", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        expected = list(csv.DictReader(file))

    scoring = Panel(page, smol, "scoring")
    scoring.run(prompt=PARAGRAPH)
    scoring.field("by").select_option("word")
    assert scoring.tokens.all_text_contents() == PARAGRAPH.split()
    bits = [float(row["surprisal"]) for row in expected]
    assert scoring.bits() == pytest.approx(bits, abs=0.006)
    scoring.tokens.first.click()
    expect(scoring.root.locator(".pieces")).to_contain_text(f"The has {bits[0]:.1f} bits")

    rows = scoring.downloaded()
    assert {"logprob", "corrected_logprob", "surprisal", "entropy"} < set(rows[0])
    for row, theirs in zip(rows, expected, strict=True):
        assert row.pop("word") == theirs["word"]
        assert {name: float(row[name]) for name in row} == {n: float(theirs[n]) for n in row}


def test_a_continuation_does_not_rank_on_the_share_of_a_longer_one(page, smol):
    ranking = Panel(page, smol, "ranking")
    ranking.run(prompt="The Statue of Liberty stands in", continuations="New\nNew York")
    expect(ranking.root.locator("tr.chosen th")).to_have_text("New York")


def compared(page, smol, **values):
    Panel(page, smol, "steering").fill(**values)
    panel = Panel(page, smol, "comparing")
    panel.run()
    return {text.replace("␣", " "): true for text, (_, true) in panel.odds().items()}


def shares(post, prompt, texts):
    """Each text's odds among `texts`, in the tokenizer's own spelling."""
    choices = post("/v1/loglikelihood", prompt=prompt, continuations=texts)["choices"]
    total = sum(math.exp(choice["logprob"]) for choice in choices)
    return {choice["text"]: math.exp(choice["logprob"]) / total for choice in choices}


def test_a_text_that_the_mask_misspells_has_its_true_odds(page, smol, post):
    prompt = 'Sentiment of "I hate it":'
    parts = [" ", " very ", " somewhat "], ["positive", "negative", "neutral"]
    expected = shares(post, prompt, list(map("".join, itertools.product(*parts))))
    pattern = " (very |somewhat )?(positive|negative|neutral)"
    shown = compared(page, smol, prompt=prompt, kind="regex", regex=pattern)
    assert float(shown[" neutral"].strip("%")) == pytest.approx(
        100 * expected[" neutral"], rel=0.03
    )
    assert_shows(shown[" negative"], math.log(expected[" negative"]))


def test_a_text_that_the_mask_hardly_draws_has_its_true_odds(page, smol, post):
    prompt = "The capital of France is"
    parts = [" the", " a"], [" sausage", " potato", " banana"], [" factory", " kingdom"]
    texts = [" Marseille", *map("".join, itertools.product(*parts))]
    assert shares(post, prompt, texts)[" Marseille"] > 0.999
    pattern = " (the|a) (sausage|potato|banana) (factory|kingdom)| Marseille"
    shown = compared(page, smol, prompt=prompt, kind="regex", regex=pattern)
    assert shown[" Marseille"] == ">99.9%"
    assert shown[" the potato kingdom"] == "<0.001%"


def test_so_has_a_value_of_a_schema_as_an_estimate(page, smol, post):
    prompt, names = "The capital of France, as JSON:\n", ["Paris sausage factory", "Marseille"]
    schema = {"properties": {"capital": {"enum": names}, "big": {"type": "boolean"}}}
    schema |= {"type": "object", "required": ["capital", "big"], "additionalProperties": False}
    values = [{"capital": name, "big": big} for name in names for big in (True, False)]
    indents = None, 0, 1, 2, 3, 4, "\t"
    texts = [json.dumps(value, indent=indent) for value in values for indent in indents]
    expected = dict.fromkeys(map(json.dumps, values), 0)
    for text, share in shares(post, prompt, texts).items():
        expected[json.dumps(json.loads(text))] += share
    shown = compared(page, smol, prompt=prompt, kind="json_schema", json_schema=json.dumps(schema))
    best = max(expected, key=expected.get)
    assert "Marseille" in best
    assert shown[best].startswith("≈")
    assert float(shown[best].strip("≈ %")) == pytest.approx(100 * expected[best], abs=2)


def test_a_rating_that_follows_position_has_no_verdict(page, smol):
    deciding = Panel(page, smol, "deciding")
    rating = {"type": "score", "instructions": "Rate the review."}
    rating["options"] = "bad\nokay\ngood\nexcellent"
    fields = {f"questions[1].{name}": value for name, value in rating.items()}
    deciding.run(input="This phone is terrible. I hate it.", **fields)
    card = deciding.root.locator(".answer").nth(1)
    expect(card.locator(".asked p")).to_have_text("No verdict")
    expect(card.locator(".doubt")).to_contain_text("where each answer stood")
    expect(deciding.warnings).to_have_count(0)
