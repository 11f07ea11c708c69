import functools
import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from logitd import Perplexity
from logitd._interface.service import Passage
from logitd._interface.steps import finish
from logitd._scoring import texts as scorer
from logitd._scoring.totals import Tally
from logitd._scoring.windows import Windows
from tests.batch.support import interrupted_after, write
from tests.support.reference import reference_logprobs
from tests.support.tiny import CORPUS
from tests.tables.support import read_output, same

TEXT = CORPUS[:300] + " “né” 🙂"
FIGURES = ["tokens", "logprob", "perplexity", "word_perplexity", "bits_per_byte"]


def perplexity(service, text, window=None, stride=None):
    scoring = scorer.Scoring(Windows.choose(service, window, stride))
    return Perplexity(**finish(scorer.score_texts(service, [text], scoring)).totals()[0])


def first_input(position, length, window, stride):
    """Where the context of the token at `position` begins, worked out for that token alone."""
    last = window
    while last < position:
        last += stride
    return max(min(last, length) - window, 0)


@given(st.integers(0, 40), st.integers(1, 12), st.data())
@settings(max_examples=100)
def test_each_token_is_predicted_once_from_its_window(length, window, data):
    stride = data.draw(st.integers(1, window))
    passages = list(Windows(window, stride).over(np.arange(length + 1, dtype=np.int32)))
    found = [(token, tokens[0]) for tokens, start in passages for token in tokens[start:]]
    expected = [(i, first_input(i, length, window, stride)) for i in range(1, length + 1)]
    assert found == expected
    assert all(len(tokens) == min(window, length) + 1 for tokens, _ in passages)


@pytest.mark.parametrize(("window", "stride"), [(None, None), (32, None), (32, 19)])
def test_it_agrees_with_transformers(service, tiny_model, window, stride):
    ids = [0, *Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode(TEXT).ids]
    length = len(ids) - 1
    logprob = 0.0
    rows_from = functools.cache(lambda first: reference_logprobs(tiny_model, ids[first:]))
    for position in range(1, length + 1):
        first = first_input(position, length, window or 512, stride or window or 512)
        logprob += float(rows_from(first)[position - 1 - first, ids[position]])
    found = perplexity(service, TEXT, window, stride)
    assert found.tokens == length
    assert found.logprob == pytest.approx(logprob, abs=1e-3)
    assert found.perplexity == pytest.approx(math.exp(-logprob / length), rel=1e-4)
    assert found.word_perplexity == pytest.approx(math.exp(-logprob / len(TEXT.split())), rel=1e-4)
    assert found.bits_per_byte == pytest.approx(-logprob / math.log(2) / len(TEXT.encode()), 1e-4)


def test_a_window_may_be_the_whole_context(service):
    text = CORPUS * 4
    found = perplexity(service, text)
    assert found.tokens > 2 * service.max_context
    assert found == perplexity(service, text, 512, 512) != perplexity(service, text, 511, 511)


def test_a_long_text_goes_to_the_engine_in_parts_with_the_same_sum(cli, service, monkeypatch):
    ids = next(service.encode([CORPUS])).tokens.ids
    at_once = service.score(list(Windows(16, 1).over(ids)), 0).result()
    expected = math.fsum(value for scores in at_once for value in scores.logprobs.tolist())
    sizes = []
    score = type(service).score

    def counting(self, passages, *more, **named):
        sizes.append(len(passages))
        return score(self, passages, *more, **named)

    monkeypatch.setattr(type(service), "score", counting)
    monkeypatch.setattr(scorer, "_PART_BYTES", 100_000)
    Path("in.txt").write_text(CORPUS)
    (report,) = cli("perplexity", "in.txt", "--window", 16, "--stride", 1, "--json").results
    assert report["logprob"] == perplexity(service, CORPUS, 16, 1).logprob == expected
    assert sum(sizes) == 2 * len(at_once) > 10 * max(sizes)


@pytest.mark.parametrize("given", ["<|im_end|>", 2])
def test_the_prefix_token_is_chosen_and_named(cli, service, given):
    write("in.jsonl", [{"text": "the sea"}])
    command = ["perplexity", "in.jsonl", "--json", "-o", "out"]
    (report,) = cli(*command, "--prefix-token", given).results
    ids = np.array([2, *next(service.encode(["the sea"])).tokens.ids[1:]], np.int32)
    (scores,) = service.score([Passage(ids, 1)], 0).result()
    for result in report, *report["documents"]:
        assert (result["prefix_token"], result["prefix_token_id"]) == ("<|im_end|>", 2)
        assert result["logprob"] == math.fsum(scores.logprobs)
    assert "prefix_token_id was 2 and is now 0" in cli(*command, "--resume").err


def test_an_undefined_ratio_is_none(service):
    empty, blank = perplexity(service, ""), perplexity(service, " \n")
    assert [getattr(empty, name) for name in FIGURES] == [0, 0, None, None, None]
    assert blank.word_perplexity is None
    assert blank.perplexity > 1
    assert Tally(900, -5000.0, 1, 900).figures()["word_perplexity"] is None


def test_totals_pool_the_tokens_of_files_and_lines(cli, service):
    Path("a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    lines = [{"id": 7, "text": "the sea"}, {"body": "x"}, "", {"text": ""}, {"text": 3}]
    Path("b.jsonl.gz").write_bytes(gzip.compress(Path(write("b", lines)).read_bytes()))
    finished = cli("perplexity", "a.txt", "b.jsonl.gz", "--json", "--window", 32)
    (report,) = finished.results
    text, sea, unnamed, empty, number = report["documents"]
    assert finished.status == 1
    for document, content in (text, TEXT), (sea, "the sea"), (empty, ""):
        assert document.items() >= perplexity(service, content, 32).model_dump().items()
    assert (sea["line"], sea["id"], empty["line"]) == (1, 7, 4)
    assert "--field; it has 'body'" in unnamed["error"]
    assert "is a number" in number["error"]
    assert report["tokens"] == text["tokens"] + sea["tokens"]
    pooled = (text["logprob"] + sea["logprob"]) / report["tokens"]
    assert report["perplexity"] == pytest.approx(math.exp(-pooled))


def test_the_table_has_a_row_for_each_document_and_the_total(cli, service):
    write("in.jsonl", [{"id": "sea", "body": "the sea"}, {"body": "the sea"}])
    heading, *rows = map(
        str.split, cli("perplexity", "in.jsonl", "--field", "body").out.splitlines()
    )
    one = perplexity(service, "the sea")
    assert heading[:3] == FIGURES[:3]
    assert [row[5:] for row in rows] == [["in.jsonl:1", "(sea)"], ["in.jsonl:2"], ["total"]]
    assert [int(row[0]) for row in rows] == [one.tokens, one.tokens, 2 * one.tokens]
    assert [float(row[2]) for row in rows] == pytest.approx([one.perplexity] * 3, abs=1e-3)


def test_a_resumed_run_gives_the_same_file_and_totals(cli):
    write("in.jsonl", [*({"id": n, "text": CORPUS[n : 5 * n]} for n in range(30)), "null"])
    command = ["perplexity", "in.jsonl", "-o", "out", "--json"]
    unbroken = cli(*command)
    whole = Path("out").read_bytes()
    assert list(map(json.loads, whole.splitlines())) == unbroken.results[0]["documents"]
    Path("out").write_bytes(whole[: len(whole) // 2])
    assert "window was 512 and is now 16" in cli(*command, "--resume", "--window", 16).err
    resumed = cli(*command, "--resume")
    assert (resumed.status, resumed.out) == (1, unbroken.out)
    assert Path("out").read_bytes() == whole


TABLE = "item,sentence\n1,the sea\n"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"stim.csv": "item,body\n1,a\n"}, "stim.csv has no column 'sentence'"),
        ({"stim.json": TABLE}, "stim.json is neither an array of objects nor"),
        ({"stim.json": '[{"sentence": "a"}'}, "not a valid JSON array"),
        ({"note.txt": "the sea"}, "--lines or --whole"),
    ],
)
def test_a_field_that_cannot_be_read_is_refused(cli, files, cause):
    for name, text in files.items():
        Path(name).write_text(text)
    finished = cli("perplexity", *files, "--field", "sentence")
    assert (finished.status, finished.out) == (2, "")
    assert cause in finished.err


def test_a_field_is_read_from_jsonl_under_any_name_and_beside_whole_texts(cli):
    Path("note.txt").write_text("the sea")
    (line,) = cli(
        "perplexity", write("part-1", [{"body": "the sea"}]), "--field", "body", "-o", "-"
    ).results
    names = [write("a.jsonl", [{"body": "the sea"}]), "note.txt"]
    both = cli("perplexity", *names, "--field", "body", "--whole", "-o", "-").results
    assert [each["logprob"] for each in both] == [line["logprob"]] * 2


def test_a_table_is_a_table_unless_it_is_taken_whole(cli, service):
    Path("t.csv").write_text("id,text\n1,the sea\n2,a ship\n")
    rows = cli("perplexity", "t.csv", "-o", "-").results
    assert [row["logprob"] for row in rows] == [
        perplexity(service, text).logprob for text in ("the sea", "a ship")
    ]
    (whole,) = cli("perplexity", "t.csv", "--whole", "-o", "-").results
    assert whole["logprob"] == perplexity(service, Path("t.csv").read_text()).logprob


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl.zst", "txt"])
def test_the_output_has_the_format_of_its_name(cli, suffix):
    write("in.jsonl", [{"id": 1, "kind": "a", "text": "the sea"}, {"id": 2, "text": 7}])
    lines = cli("perplexity", "in.jsonl", "--keep", "kind,id", "-o", "-").results
    assert (lines[0]["kind"], lines[1]["status"], "text" in lines[0]) == ("a", 400, False)
    cli("perplexity", "in.jsonl", "--keep", "kind,id", "-o", f"p.{suffix}")
    for row, line in zip(read_output(f"p.{suffix}"), lines, strict=True):
        assert all(same(row[name], line.get(name)) for name in row.keys() | line.keys())


def test_the_input_may_be_compressed_before_a_run_is_resumed(cli):
    write("in.jsonl", [{"text": "the sea"}] * 600)
    with interrupted_after(2):
        cli("perplexity", "in.jsonl", "-o", "out")
    Path("in.jsonl.gz").write_bytes(gzip.compress(Path("in.jsonl").read_bytes()))
    assert "kept from before" in cli("perplexity", "in.jsonl.gz", "-o", "out", "--resume").err
    assert Path("out").read_text() == cli("perplexity", "in.jsonl", "-o", "-").out


def test_a_text_that_the_cache_cannot_hold_fails_no_other(cli):
    write("in.jsonl", [{"text": text} for text in ["a", "b", CORPUS * 3, "c", "d"]])
    for command in "perplexity", "score":
        results = cli(command, "in.jsonl", "--cache-memory", "100kB", "-o", "-").results
        assert ["--cache-memory" in row.get("error", "") for row in results] == [0, 0, 1, 0, 0]


def test_what_json_forbids_harms_only_a_field_that_is_read(cli, service):
    values = ["NaN", "-Infinity", "1e999", '"\\ud83d"', '{"a": [NaN]}', "[" * 200 + "]" * 200]
    lines = [f'{{"id": 1, "score": {value}, "text": "the sea"}}' for value in values]
    lines += ['{"id": NaN, "text": "the sea"}', '{"text": NaN}', '{"text": "\\ud83d"}', "[NaN]"]
    results = cli("perplexity", write("in.jsonl", lines), "-o", "-").results
    logprob = perplexity(service, "the sea").logprob
    assert [result.get("logprob") for result in results] == [logprob] * 7 + [None] * 3
    assert [result.get("id") for result in results[:7]] == [1] * 6 + [None]
    assert [result["status"] for result in results[7:]] == [400] * 3


def test_the_report_names_what_failed_and_what_was_warned_of(cli):
    Path("stim.csv").write_text("Stimuli\nid,text\n1,the sea\n")
    Path("latin.txt").write_bytes(b"n\xe9")
    finished = cli("perplexity", "stim.csv", "latin.txt", "--html", "page", "-o", "out")
    assert [row.split()[-1] for row in finished.out.splitlines()] == ["document", "total"]
    assert "latin.txt</b>: Byte 2 is not valid" in Path("page").read_text()
    assert "The header of stim.csv is on line 2" in Path("page").read_text()


def test_the_report_keeps_markup_as_text(cli):
    Path("<img src=x>.txt").write_text("<marquee>the sea")
    assert cli("perplexity", "<img src=x>.txt", "--html", "page.html").status == 0
    page = Path("page.html").read_text()
    assert "img src=x" in page
    assert "<img src=x" not in page
    assert "<marquee" not in page


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--window", 513], "the context holds 512"),
        (["--window", 8, "--stride", 9], "would skip tokens"),
        (["--prefix-token", "the keeper counted"], "--prefix-token should be"),
        (["--prefix-token", 420], "420"),
        (["--html", "in.txt"], "would overwrite the input"),
        (["--html", "page", "-o", "out", "--resume"], "does not keep"),
    ],
)
def test_a_mistake_gets_a_message(cli, flags, cause):
    finished = cli("perplexity", write("in.txt", ["the sea"]), *flags)
    assert finished.status == 2
    assert cause in finished.err
