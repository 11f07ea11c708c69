"""Scored texts and their tables, against transformers in float64 and plain loops."""

import functools
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from logitd._interface.steps import finish
from logitd._reports.passages import surprisals
from logitd._scoring import texts as scoring
from logitd._scoring.columns import column_types, table
from logitd._scoring.windows import Windows
from logitd._text.tokenizer.words import split_words
from tests.serving.helpers import refusal, serve
from tests.support.reference import GPT2
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CORPUS, VOCAB_SIZE, write_byte_level_tokenizer, write_llama
from tests.text.variants import update, write_prepending_tokenizer, write_tokenizer_with_gaps

TEXTS = [
    "The naïve café keeper counted 🙂 ships",
    "  the   sea  is\n\ncalm.\t \n",
    "é👩‍🔬 東京 x",
    " ".join(CORPUS.split()[:30]),
    "a",
]
UNITS = ("document", "word", "token")


def score(service, texts, window=None, stride=None, by="word", **settings):
    asked = scoring.Scoring(Windows.choose(service, window, stride), **settings)
    asked = asked if by is None else asked.by(by)
    scoring.check_scoring(service, asked)
    return finish(scoring.score_texts(service, texts, asked))


def rows(scored, by, number=0, **settings):
    source, columns = table(scored, by, **settings)
    return {name: column[source == number].tolist() for name, column in columns.items()}


class Reference:
    """It runs the model on each token's own window, and aligns tokens by their bytes."""

    def __init__(self, model, prefix, ends, dummy_space):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self.network = AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float64).eval()
        self.tokenizer = (
            AutoTokenizer.from_pretrained(model).backend_tokenizer
            if model == GPT2
            else Tokenizer.from_file(str(model / "tokenizer.json"))
        )
        self.prefix, self.dummy_space = prefix, dummy_space
        self.needs_bos = dummy_space
        unescape = {character: byte for byte, character in bytes_to_unicode().items()}

        def spell(piece):
            if not dummy_space:
                return bytes(map(unescape.get, piece))
            is_byte = re.fullmatch("<0x..>", piece)
            return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()

        ids = range(self.network.config.vocab_size)
        self.bytes = [spell(self.tokenizer.id_to_token(token) or "") for token in ids]
        spaced = np.array([bool(re.match(r"\s", b.decode(errors="replace"))) for b in self.bytes])
        self.spaced, self.is_end = spaced, np.isin(ids, ends)
        self.run = functools.cache(self._run)

    def _run(self, ids):
        import torch

        with torch.inference_mode():
            return self.network(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    def tables(self, text, window, stride):
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        path, count, full = (self.prefix, *ids), len(ids), []
        stride = min(stride, window - self.needs_bos)

        def seen(end):
            tokens = path[max(end - window, 0) : end]
            return (self.prefix, *tokens[1:]) if self.needs_bos else tokens

        for place in range(count):
            end = min(window + math.ceil(max(place + 1 - window, 0) / stride) * stride, count)
            full.append(self.run(seen(end))[place - end])
        after = self.run(seen(len(path)))[-1]
        full = np.array(full)
        own = full[np.arange(count), ids]
        mean = (np.exp(full) * full).sum(1)
        variance = (np.exp(full) * (full - mean[:, None]) ** 2).sum(1)

        data, starts = text.encode(), []
        at = -(self.dummy_space and not text.startswith(" "))
        for token in ids:
            starts.append(len(data[: max(at, 0)].decode(errors="ignore")))
            at += len(self.bytes[token])
        tokens = {
            "token_id": ids,
            "start": starts,
            "logprob": own,
            "rank": 1 + (full > own[:, None]).sum(1),
            "entropy": -mean,
            "variance": variance,
            "top_ids": np.argsort(-full)[:, :3],
            "top_logprobs": -np.sort(-full)[:, :3],
        }
        lowest = max(1, count // 5)
        document = {
            "logprob": [own.sum()],
            "mean_entropy": [-mean.mean()],
            "min_k": [np.sort(own)[:lowest].mean()],
            "min_k_plus_plus": [np.sort((own - mean) / np.sqrt(variance))[:lowest].mean()],
        }

        def log_mass(place, among):
            return np.log(np.exp([*full, after][place])[among | self.is_end].sum())

        words, first = [], 0
        for word in re.finditer(r"\S+", text):
            last = sum(start < word.end() for start in starts)
            opening = self.spaced if self.spaced[ids[first]] else ~self.spaced
            total = own[first:last].sum()
            corrected = total + log_mass(last, self.spaced) - log_mass(first, opening)
            figures = total, corrected, -corrected / math.log(2), -mean[first]
            words.append((len(words), *word.span(), last - first, *figures))
            first = last
        names = [name for name in column_types("word", 0) if name != "word"]
        return document, dict(zip(names, zip(*words, strict=True), strict=True)), tokens


@pytest.mark.parametrize(
    "kind", ["byte level", "SentencePiece", pytest.param("gpt2", marks=pytest.mark.slow)]
)
def test_every_measure_matches_float64(kind, tiny_model, tmp_path):
    if kind == "SentencePiece":
        model = write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer)
        reference = Reference(model, 1, [2], dummy_space=True)
    elif kind == "gpt2":
        model, reference = GPT2, Reference(GPT2, 50256, [50256], dummy_space=False)
    else:
        model, reference = tiny_model, Reference(tiny_model, 0, [2], dummy_space=False)
    with serve(model, cache_memory="128MB") as service:
        for window, stride in [(128, 128), (12, 7), (12, 12)][: 2 if kind == "gpt2" else 3]:
            scored = score(service, TEXTS, window, stride, top_k=3)
            for number, text in enumerate(TEXTS):
                assert rows(scored, "word", number)["word"] == text.split()
                for by, expected in zip(UNITS, reference.tables(text, window, stride), strict=True):
                    found = rows(scored, by, number)
                    for name, values in expected.items():
                        # Deep in a real vocabulary, neighbours differ by less than float32 tells.
                        slack = {"rtol": 2e-3 if (kind, name) == ("gpt2", "rank") else 1e-4}
                        np.testing.assert_allclose(
                            found[name], values, atol=2e-4, err_msg=f"{name} {text!r}", **slack
                        )


@pytest.mark.parametrize("window", [None, 5])
def test_a_document_has_the_bits_of_perplexity(service, window):
    texts = [*TEXTS, "", " ", "<|endoftext|>The sea", "<|endoftext|>"]
    for by in "document", "word":
        scored = score(service, texts, window, by=by)
        for number, text in enumerate(texts):
            found = rows(scored, "document", number)
            for name, value in score(service, [text], window, by=None).totals()[0].items():
                assert found[name] == [value] or (value is None and math.isnan(found[name][0]))


def test_values_depend_on_neither_the_other_texts_nor_the_parts(service, monkeypatch):
    together = score(service, ["", *TEXTS, " "], 9, 4, top_k=2)
    monkeypatch.setattr(scoring, "_PART_BYTES", 4800)
    for number, text in enumerate(TEXTS, 1):
        for by in UNITS:
            expected = rows(together, by, number)
            assert rows(score(service, [text], 9, 4, top_k=2, by=by), by) == expected
            assert rows(together.take([0, number]), by, 1) == expected


def test_the_end_of_a_long_text_costs_less_than_a_window(service):
    def computed(first, by):
        before = service.stats()["tokens_computed"]
        score(
            service,
            [[first, *np.random.default_rng(first).integers(3, 400, 799).tolist()]],
            400,
            by=by,
        )
        return service.stats()["tokens_computed"] - before

    assert computed(11, "word") - computed(12, "document") < 140


def test_a_bad_text_fails_alone_and_keeps_its_place(service):
    texts = ["a b", "\ud800", [VOCAB_SIZE], [-1], "c"]
    scored = score(service, texts)
    assert sorted(scored.errors) == [1, 2, 3]
    assert "surrogate" in scored.errors[1].message
    assert table(scored, "word").source.tolist() == [0, 0, 4]
    assert rows(scored, "token", 4) == rows(score(service, ["c"]), "token")
    assert scored.take([4, 3]).errors.keys() == {1}


@pytest.mark.parametrize("texts", [[], [""], [[]]])
def test_a_table_with_no_tokens_has_its_columns(service, texts):
    scored = score(service, texts, top_k=2)
    for by in UNITS:
        source, columns = table(scored, by)
        assert len(source) == (len(texts) if by == "document" else 0)
        types = {name: kind.type for name, kind in column_types(by, 2).items()}
        assert {name: column.dtype for name, column in columns.items()} == types
    assert table(scored, "token").columns["top_ids"].shape == (0, 2)


@pytest.mark.parametrize(
    "settings",
    [{"top_k": -1}, {"top_k": VOCAB_SIZE + 1}, {"top_k": 1.0}, {"prefix_token": "a b c"}],
)
def test_what_would_fail_every_text_is_refused(service, settings):
    assert refusal(score, service, [], **settings).param == next(iter(settings))


def test_ids_are_scored_as_their_text(service, encode):
    for text in *TEXTS, "<|endoftext|> the sea":
        scored = score(service, [text, encode(text)])
        for by in UNITS:
            np.testing.assert_equal(rows(scored, by, 1), rows(scored, by, 0))


def test_min_k_takes_the_floor_of_the_exact_share(service):
    scored = score(service, [list(range(100, 200))])
    for share, count in (0.29, 29), (0.001, 1), (1, 100):
        expected = np.sort(scored.logprobs)[:count].mean(dtype=np.float64)
        assert rows(scored, "document", min_k=share)["min_k"] == [pytest.approx(expected, 1e-12)]


def test_a_model_with_no_variance_has_a_min_k_plus_plus_of_zero(tmp_path):
    from safetensors.numpy import load_file, save_file

    path = write_llama(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]}, path)
    with serve(tmp_path) as service:
        assert rows(score(service, ["the sea"]), "document")["min_k_plus_plus"] == [0]


def write_spanning_tokenizer(folder):
    """It has tokens that run over the end of a word, as Llama 3's and SuperBPE's do."""
    write_byte_level_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([".\n\n", " of the"])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_tokens_that_run_past_a_word_leave_the_model_no_choice_there(tmp_path):
    write_llama(tmp_path, write_tokenizer=write_spanning_tokenizer, vocab_size=VOCAB_SIZE + 2)
    with serve(tmp_path) as service:
        scored = score(service, ["the.\n\n", "the.\n\nsea of the night"])
        opening = rows(score(service, ["the"]), "word")
    alone, words = rows(scored, "word", 0), rows(scored, "word", 1)
    start = float(scored.edges[0, 0])
    assert opening["corrected_logprob"][0] < opening["logprob"][0] - start
    assert alone["corrected_logprob"] == [alone["logprob"][0] - start]
    assert words["corrected_logprob"][0] == alone["corrected_logprob"][0]
    assert words["word"] == ["the.", "sea", "of", "the", "night"]
    assert words["tokens"][2:4] == [1, 0]
    assert np.isnan([words[name][3] for name in ("logprob", "surprisal", "entropy")]).all()
    assert np.nansum(words["logprob"]) == pytest.approx(rows(scored, "document", 1)["logprob"][0])
    assert np.nanmin(words["surprisal"]) > 0


def write_composing_tokenizer(folder):
    write_byte_level_tokenizer(folder)
    steps = [{"type": "NFKC"}, {"type": "Lowercase"}]
    update(folder / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": steps})


def write_tokenizer_with_two_openers(folder):
    write_byte_level_tokenizer(folder, adds_bos=True)
    processor = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    processor["single"].insert(0, processor["single"][0])
    update(folder / "tokenizer.json", post_processor=processor)


@pytest.mark.parametrize(
    ("write", "text", "starts", "counts"),
    [
        (write_composing_tokenizer, "e\u0301 THE ﬁ x", [0, 0, 2, 6, 7, 7, 8, 9], [2, 1, 3, 2]),
        (write_tokenizer_with_gaps, "\x04\x04!\x04? \x06 the", [2, 4, 5, 7], [2, 1, 1]),
        (write_tokenizer_with_gaps, "\x04 the", [1], [0, 1]),
        (write_prepending_tokenizer, "the</s>the the", [0, 3, 7, 10], [3, 1]),
        (write_sentencepiece_tokenizer, "<s> the", [3], [0, 1]),
        (write_tokenizer_with_two_openers, " the the", [0, 0, 4], [2, 1]),
    ],
)
def test_offsets_are_in_the_text_as_it_was_given(tmp_path, write, text, starts, counts):
    with serve(write_llama(tmp_path, write_tokenizer=write)) as service:
        scored = score(service, [text])
    assert scored.offsets.tolist() == starts
    assert rows(scored, "word")["tokens"] == counts
    assert "".join(piece.text for piece in surprisals(scored.excerpt(0, 99))) == text
    assert bool(scored.warnings) == ("\x04" in text)


def test_pieces_split_no_character(service):
    scored = score(service, ["é👩‍🔬 the", ""])
    bits = surprisals(scored.excerpt(0, 99))
    assert [piece.text for piece in bits] == ["é", "👩‍🔬", " the"]
    assert sum(bits.values()) == pytest.approx(-scored.logprobs.sum() / math.log(2))
    assert list(surprisals(scored.excerpt(0, 1)).items()) == list(bits.items())[:1]
    assert surprisals(scored.excerpt(1, 99)) == {}


@given(st.lists(st.text("a é\n\0\x1c\x85\xa0\u200b\u3000🙂", max_size=8), max_size=4))
def test_words_are_those_that_perplexity_counts(texts):
    expected = [
        (found[0], number, *found.span())
        for number, text in enumerate(texts)
        for found in re.finditer(r"\S+", text)
    ]
    assert list(zip(*split_words(texts), strict=True)) == expected
