import pickle
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import logitd
from logitd._scoring import texts as models
from tests.serving.helpers import HELLO, load, refusal
from tests.support.reference import reference_logprobs
from tests.support.tiny import VOCAB_SIZE, write_llama
from tests.text.variants import write_tokenizer_with_gaps

TEXTS = ["The naïve keeper  counted", "", "the sea 🙂"]
ARRAYS = ("ids", "offsets", "logprobs", "rank", "entropy", "variance", "top_ids", "top_logprobs")


def arrays(item):
    return {name: getattr(item, name).tolist() for name in ARRAYS}


def test_an_item_agrees_with_the_whole_rows(lm, encode):
    scores = lm.score(TEXTS, top_k=30)
    assert [item.text for item in scores] == TEXTS
    for item in scores:
        assert item.ids.tolist() == encode(item.text)
        assert {len(item.tokens), *(len(column) for column in arrays(item).values())} == {
            len(item.ids)
        }
        rows = lm.logprobs([0, *item.ids])[:-1]
        assert item.logprobs.tolist() == rows[np.arange(len(rows)), item.ids].tolist()
        assert item.top_logprobs.tolist() == (-np.sort(-rows)[:, :30]).tolist()
        assert item.top_ids.shape == (len(rows), 30)
    assert scores[2].tokens[:3] == ["the", " sea", " "]


def test_row_i_follows_token_i(lm, tiny_model):
    rows = lm.logprobs(TEXTS[0])
    assert rows.dtype == np.float32
    expected = reference_logprobs(tiny_model, lm.tokenize(TEXTS[0]))
    np.testing.assert_allclose(rows, expected, atol=1e-4)
    assert lm.logprobs("").shape == (0, VOCAB_SIZE)
    assert len(lm.logprobs(np.ones(lm.max_context, int))) == lm.max_context
    for given in [1] * (lm.max_context + 1), "the sea " * 100_000:
        assert refusal(lm.logprobs, given).code == "context_length_exceeded"
    assert "holds 'a'" in refusal(lm.logprobs, ["a", "b"]).message


def test_texts_come_in_any_collection(lm, encode):
    expected = [arrays(item) for item in lm.score(TEXTS)]
    ids = [np.array(encode(text), np.int64) for text in TEXTS]
    for given in iter(TEXTS), np.array(TEXTS), pd.Series(TEXTS), ids, pd.Series(ids):
        assert [arrays(item) for item in lm.score(given)] == expected
    for given in TEXTS[0], {TEXTS[0]}, encode(TEXTS[0]), [list(ids[0])]:
        assert [arrays(item) for item in lm.score(given)] == expected[:1]
    assert len(lm.score([])) == 0


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (pd.Series(["a", None]), "texts[1] must be a string"),
        (pd.Series([7, 8]), "texts[0] must be a string"),
        (pd.DataFrame({"text": ["a"]}), "one of its columns"),
        ({"a": "b"}, "not dict"),
        (b"a", "not bytes"),
        (["a", [1.5]], "texts[1] must list messages or token ids, and holds 1.5"),
        (["never scored", [2**70]], "texts[1]: "),
        (["never scored", "\ud800"], "texts[1]: The text holds a lone surrogate"),
    ],
)
def test_a_bad_text_is_named_before_any_is_scored(lm, service, texts, words):
    before = service.stats()["tokens_computed"]
    assert words in refusal(lm.score, texts).message
    assert service.stats()["tokens_computed"] == before


def test_scores_are_a_sequence(lm):
    scores = lm.score(TEXTS, top_k=1)
    assert arrays(scores[-1]) == arrays(scores[np.int64(2)]) == arrays(scores[::-2][0])
    assert isinstance(scores[1:], logitd.TextScores)
    assert scores[::-2].to_pandas()["document"].tolist() == [2, 0]
    assert len(scores[5:].to_pandas("word")) == 0
    with pytest.raises(IndexError):
        scores[3]
    scores[0].logprobs[:] = 0
    assert scores[0].logprobs.all()
    assert arrays(pickle.loads(pickle.dumps(scores))[0]) == arrays(scores[0])


def test_a_frame_lines_up_with_the_series_that_was_scored(lm):
    stimuli = pd.DataFrame({"sentence": TEXTS}, index=[30, 10, 20])
    scores = lm.score(stimuli["sentence"], top_k=2)
    documents = stimuli.join(scores.to_pandas())
    assert documents["text"].tolist() == TEXTS
    assert documents.loc[30, "perplexity"] == lm.perplexity(TEXTS[0]).perplexity
    assert scores[2:].to_pandas(by="word")["word"].loc[20].tolist() == TEXTS[2].split()
    tokens = scores.to_pandas(by="token").loc[20]
    assert np.stack(tokens["top_ids"]).tolist() == scores[2].top_ids.tolist()
    assert scores.to_pandas(min_k=1)["min_k"][30] == pytest.approx(scores[0].logprobs.mean())
    assert refusal(scores.to_pandas, "words").param == "by"
    assert refusal(scores.to_pandas, min_k=20).param == "min_k"


def test_only_a_frame_needs_pandas(lm, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    scores = lm.score(TEXTS)
    assert "3 texts" in repr(scores)
    with pytest.raises(ImportError, match="pip install pandas"):
        scores.to_pandas()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.styles = set(), "", set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.styles.add(dict(attributes).get("style"))

    def handle_data(self, data):
        self.text += data


def test_a_notebook_shows_text_as_text_and_only_so_much(lm):
    text = '<script>alert("é")</script> &amp; \x1b[2J'
    scores = lm.score(text)
    for page in Page(scores._repr_html_()), Page(scores[0]._repr_html_()):
        assert page.tags == {"div", "span"}
        assert page.text.startswith(text.replace("\x1b", "\\x1b"))
        assert len(page.styles) > 6
    assert "\x1b" not in repr(scores)

    many = lm.score(["the sea " * 1000, *["a"] * 500])
    assert "20 of 501 texts" in many._repr_html_()
    assert "2,000 more characters" in many[0]._repr_html_()
    assert len(Page(many._repr_html_()).text) < 2000
    assert len(repr(many)) < 1000


def test_ids_text_and_the_vocabulary_agree(lm, encode):
    ids = lm.tokenize(TEXTS[0])
    assert ids == encode(TEXTS[0])
    assert lm.detokenize(pd.Series(ids)) == TEXTS[0]
    assert b"".join(lm.vocabulary[token] for token in ids) == TEXTS[0].encode()
    sent = lm.chat(HELLO, max_tokens=1, return_token_ids=True).choices[0].prompt_token_ids
    assert lm.tokenize(HELLO) == lm.tokenize(messages=HELLO) == sent


def test_a_padded_head_and_dropped_characters_are_accounted_for(tmp_path):
    write_llama(tmp_path, write_tokenizer=write_tokenizer_with_gaps, vocab_size=VOCAB_SIZE + 4)
    with load(tmp_path) as lm:
        assert lm.vocabulary[VOCAB_SIZE:] == [b""] * 4
        with pytest.warns(UserWarning, match="cannot spell U.0004"):
            assert lm.logprobs("a\x04").shape == (1, len(lm.vocabulary))
        scores = lm.score(["a", "a\x04", "\x04"])
    assert [warning.code for warning in scores.warnings] == ["dropped_characters"]
    assert [len(item.warnings) for item in scores] == [0, 1, 1]
    assert "U+0004" in repr(scores)


def test_a_result_that_memory_cannot_hold_is_refused_before_any_token_runs(
    lm, service, monkeypatch
):
    monkeypatch.setattr(models, "free_memory", lambda: 100 << 20)
    before = service.stats()["tokens_computed"]
    error = refusal(lm.score, "the sea " * 10_000, top_k=420)
    assert (error.param, "GB" in error.message) == ("top_k", True)
    assert service.stats()["tokens_computed"] == before


def test_rows_that_memory_cannot_hold_are_refused(lm, monkeypatch):
    monkeypatch.setattr(models, "_SURELY_FREE", 0)
    monkeypatch.setattr(models, "free_memory", lambda: 4 * 10 * VOCAB_SIZE)
    assert lm.logprobs([5] * 10).shape == (10, VOCAB_SIZE)
    assert "GB is free" in refusal(lm.logprobs, [5] * 11).message
