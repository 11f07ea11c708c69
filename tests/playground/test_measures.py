"""Score's entropy, words and CSV."""

import csv
import io
import json
import math
import sys

import pytest
from playwright.sync_api import expect

import logitd
from tests.playground.network import Network
from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, clusters
from tests.replay.conftest import cli  # noqa: F401
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.server import running_server
from tests.support.tiny import write_llama

PREFIX = "<|endoftext|>"
# A text area turns a carriage return into a line feed.
SPACES = [c for c in map(chr, range(sys.maxunicode)) if c.isspace() and c != "\r"]
TEXT = f' The  keeper, "né" 👩‍👩‍👧 said\n\n{"sea".join(SPACES)}a\ufeffb\u200bc {MARKUP} \n'
FORMULAS = '=1+1 +a -b @c -1 +1,5 -.5e3% - = a=b -1+1 "q" a,b;=c -٣'


@pytest.fixture
def scoring(page, url):
    return Panel(page, url, "scoring")


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def downloaded(panel):
    with panel.page.expect_download() as download:
        panel.button("Download CSV").click()
    data = download.value.path().read_bytes()
    assert data.startswith(b"\xef\xbb\xbf")
    return rows_in(data.decode("utf-8-sig"))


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
    scores = lm.score(text, prefix_token=PREFIX)
    words = scores.to_pandas("word")
    scoring.run(prompt=text, prefix_token=PREFIX, by="word")
    rows = downloaded(scoring)
    assert list(rows[0]) == ["position", "word", "start", "end", "tokens", "logprob", "entropy"]
    assert_is_table(rows, words)
    assert scoring.text == PREFIX + text.removeprefix(PREFIX)
    shown = slice(1, len(words) + 1)
    assert scoring.bits()[shown] == pytest.approx(list(-words.logprob / math.log(2)), abs=0.006)
    expect(scoring.root.locator(".remark")).to_contain_text("plain sum")
    assert_no_markup_got_in(page)

    scoring.fill(shade="entropy")
    assert scoring.bits()[shown] == pytest.approx(list(words.entropy / math.log(2)), abs=0.006)
    scoring.fill(by="token")
    expect(scoring.outdated).to_be_empty()
    rows = downloaded(scoring)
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
                assert_is_table(downloaded(scoring), lm.score(text).to_pandas(by))


def test_a_word_without_a_score_has_empty_cells(page, scoring):
    # As in a vocabulary whose tokens hold several words.
    Network(page).change('"echo"', {'"text_offset":[0,3,7,10]': '"text_offset":[0,3,4,10]'})
    scoring.run(prompt="The sea is calm", by="word")
    cells = [(row["word"], row["tokens"], bool(row["logprob"])) for row in downloaded(scoring)]
    assert cells == [
        ("The", "1", False),
        ("sea", "2", True),
        ("is", "0", False),
        ("calm", "1", True),
    ]
    assert scoring.tokens.all_text_contents() == ["The", "sea is", "calm"]


def test_the_formula_guard_is_the_commands(scoring, model, cli):  # noqa: F811
    with open("in.jsonl", "w") as file:
        json.dump({"text": FORMULAS}, file)
    assert cli("score", "in.jsonl", "--model", model, "--by", "word", "-o", "out.csv").status == 0
    with open("out.csv", encoding="utf-8-sig") as file:
        expected = [row["word"] for row in csv.DictReader(file)]
    assert {"'=1+1", "-1"} < set(expected)
    scoring.run(prompt=FORMULAS, by="word")
    assert [row["word"] for row in downloaded(scoring)] == expected


def test_entropy_shades_the_text_and_is_told_for_a_token(scoring, api):
    text = "The sea 🙂 is"
    reply = api("/v1/completions", prompt=text, echo=True, max_tokens=0, logprobs=421)
    logprobs = reply["choices"][0]["logprobs"]
    tops = logprobs["top_logprobs"][1:]
    bits = [0, *(-sum(math.exp(x) * x for x in top.values()) / math.log(2) for top in tops)]
    scoring.run(prompt=text, shade="entropy")
    firsts = [bits[run.start] for run in clusters(logprobs["tokens"])]
    assert scoring.bits() == pytest.approx(firsts, abs=0.006)
    expect(scoring.root.locator(".legend")).to_contain_text("Entropy")
    scoring.select(1)
    expect(scoring.why).to_contain_text(f"The entropy here was {bits[1]:.1f} bits")


def test_an_engine_without_measures_still_scores(page, scoring):
    scoring.run()
    expected = scoring.bits()
    Network(page).refuse('"measures"', 501, code="unsupported", param="measures", message="No.")
    scoring.run(shade="entropy")
    assert scoring.bits() == expected
    expect(scoring.root.locator(".remark")).to_contain_text("gives no entropy")
    expect(scoring.why).not_to_contain_text("entropy")
    assert "measures" not in scoring.sent()
    assert {(row["entropy"], bool(row["logprob"])) for row in downloaded(scoring)[1:]} == {
        ("", True)
    }
