"""Score's entropy, words and CSV."""

import csv
import json
import math
import sys

import pytest
from playwright.sync_api import expect

import logitd
from tests.batch.conftest import cli  # noqa: F401
from tests.playground.network import Network
from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, clusters
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.server import running_server
from tests.support.tiny import write_llama

PREFIX = "<|endoftext|>"
# A text area turns a carriage return into a line feed.
SPACES = [c for c in map(chr, range(sys.maxunicode)) if c.isspace() and c != "\r"]
TEXT = f' The  keeper, "né" 👩‍👩‍👧 said\n\n{"sea".join(SPACES)}a\ufeffb\u200bc {MARKUP} \n'
WORD_MEASURES = ["logprob", "corrected_logprob", "surprisal", "entropy"]
FORMULAS = '=1+1 +a -b @c -1 +1,5 -.5e3% - = a=b -1+1 "q" a,b;=c -٣'


@pytest.fixture
def scoring(page, url):
    return Panel(page, url, "scoring")


def assert_is_table(rows, frame):
    for name in rows[0]:
        cells, expected = [row[name] for row in rows], frame[name].tolist()
        if name in ("word", "token"):
            assert [cell.removeprefix("'") for cell in cells] == expected
        else:
            numbers = [float(cell or "nan") for cell in cells]
            assert numbers == pytest.approx(expected, rel=1e-12, nan_ok=True), name


@pytest.mark.parametrize(
    "text", [TEXT, "🙂 is calm", PREFIX + "The sea is calm, said the keeper.\n" * 15]
)
def test_words_and_tokens_are_those_of_lm_score(page, scoring, lm, text):
    scores = lm.score(text)
    words = scores.to_pandas("word")
    scoring.run(prompt=text, by="word")
    rows = scoring.downloaded()
    assert list(rows[0]) == ["position", "word", "start", "end", "tokens", *WORD_MEASURES]
    assert_is_table(rows, words)
    assert scoring.text == text
    shown = slice(len(words))
    assert scoring.bits()[shown] == pytest.approx(list(words.surprisal.clip(0)), abs=0.006)
    assert_no_markup_got_in(page)

    scoring.fill(shade="entropy")
    assert scoring.bits()[shown] == pytest.approx(list(words.entropy / math.log(2)), abs=0.006)
    scoring.fill(by="token")
    expect(scoring.outdated).to_be_empty()
    rows = scoring.downloaded()
    assert list(rows[0]) == list(scores.to_pandas("token").columns[-8:])
    assert_is_table(rows, scores.to_pandas("token"))


@pytest.mark.slow
@pytest.mark.usefixtures("own_load")
def test_so_are_those_of_a_tokenizer_that_adds_bos_and_a_space(page, tmp_path):
    model = write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer, vocab_size=1024)
    with running_server(model) as url, logitd.load(model, cache_memory="64MB") as lm:
        scoring = Panel(page, url, "scoring")
        for text in TEXT, "🙂 1", "The sea is calm, said the keeper.\n" * 15:
            for by in "word", "token":
                scoring.run(prompt=text, by=by)
                assert_is_table(scoring.downloaded(), lm.score(text).to_pandas(by))


def test_digits_are_the_id_of_a_prefix_token_and_the_units_are_stated(scoring, lm):
    text = "The sea is calm"
    by_id, by_digit = (lm.score(text, prefix_token=token) for token in (0, "0"))
    assert by_id.to_pandas("token").logprob[0] != by_digit.to_pandas("token").logprob[0]
    for by, units in ("token", "in nats"), ("word", "surprisal in bits and the rest in nats"):
        scoring.run(prompt=text, prefix_token="0", by=by)
        assert_is_table(scoring.downloaded(), by_id.to_pandas(by))
        expect(scoring.root.locator(".download")).to_contain_text(units)


def test_a_word_without_a_token_has_empty_cells(page, scoring, api):
    # As in a vocabulary whose tokens hold several words.
    words = api("/v1/words", text="The sea is calm")["words"]
    words[1]["tokens"] += words[2]["tokens"]
    words[2] |= dict.fromkeys(WORD_MEASURES) | {"tokens": 0}
    Network(page).change("v1/words", {'"usage"': f'"words":{json.dumps(words)},"usage"'})
    scoring.run(prompt="The sea is calm", by="word")
    assert [bool(row["surprisal"]) for row in scoring.downloaded()] == [True, True, False, True]
    assert scoring.tokens.all_text_contents() == ["The", "sea is", "calm"]


def test_the_formula_guard_is_the_commands(scoring, model, cli):  # noqa: F811
    with open("in.jsonl", "w") as file:
        json.dump({"text": FORMULAS}, file)
    assert cli("score", "in.jsonl", "--model", model, "--by", "word", "-o", "out.csv").status == 0
    with open("out.csv", encoding="utf-8-sig") as file:
        expected = [row["word"] for row in csv.DictReader(file)]
    assert {"'=1+1", "-1"} < set(expected)
    scoring.run(prompt=FORMULAS, by="word")
    assert [row["word"] for row in scoring.downloaded()] == expected


def test_entropy_shades_the_text_and_is_told_for_a_token(scoring, api):
    text = "The sea 🙂 is"
    reply = api("/v1/completions", prompt=text, add_bos=True, echo=True, max_tokens=0, logprobs=421)
    logprobs = reply["choices"][0]["logprobs"]
    tops = logprobs["top_logprobs"][1:]
    bits = [-sum(math.exp(x) * x for x in top.values()) / math.log(2) for top in tops]
    scoring.run(prompt=text, shade="entropy")
    firsts = [bits[run.start] for run in clusters(logprobs["tokens"][1:])]
    assert scoring.bits() == pytest.approx(firsts, abs=0.006)
    expect(scoring.root.locator(".legend")).to_contain_text("Entropy")
    scoring.select(1)
    expect(scoring.why).to_contain_text(f"The entropy here was {bits[1]:.1f} bits")


def test_a_remote_engine_scores_without_measures_a_prefix_token_or_words(page, scoring, api):
    text = "The sea is calm"
    reply = api("/v1/completions", prompt=text, echo=True, max_tokens=0, logprobs=0)
    _, *logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
    network = Network(page)
    for param in "measures", "add_bos":
        network.refuse(f'"{param}"', 501, code="unsupported", param=param, message="No.")
    network.refuse("v1/words", 501, code="unsupported", message="No.")
    scoring.run(prompt=text, shade="entropy", by="word")
    assert scoring.bits() == pytest.approx([0, *(-x / math.log(2) for x in logprobs)], abs=0.006)
    for words in "puts no token first", "cannot score words", "gives no entropy":
        expect(scoring.root.locator(".remark")).to_contain_text(words)
    expect(scoring.why).not_to_contain_text("entropy")
    assert not {"measures", "add_bos"} & set(scoring.sent())
    cells = {(row["entropy"], bool(row["logprob"])) for row in scoring.downloaded()[1:]}
    assert cells == {("", True)}
    scoring.select(0)
    expect(scoring.why).to_contain_text("has no score")
