"""Chats, ids, contexts and several fields, through the commands and through Python."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from transformers import AutoTokenizer

import logitd
from logitd._serving.local import LocalService
from tests.batch.support import interrupted_after, write
from tests.compare.support import SMALL
from tests.serving.helpers import refusal
from tests.support.reference import reference_logprobs
from tests.support.tiny import CORPUS, write_llama
from tests.tables.support import FORMATS, read_output, write_csv
from tests.tables.test_score import on_screen


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    chat("Is the sea calm?", "Yes, the sea is calm.", "Why?", "né 雨", system="Be brief."),
    chat("hello", "there"),
]


@pytest.fixture(scope="module")
def lm(tiny_model):
    with logitd.load(tiny_model, **SMALL) as lm:
        yield lm


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def logprobs_of(model, ids):
    """By transformers. Entry i is about token i."""
    rows = reference_logprobs(model, ids)
    return np.array([math.nan, *rows[np.arange(len(ids) - 1), ids[1:]]]), np.roll(rows, 1, 0)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_sequence_has_the_templates_ids_and_transformers_values(
    cli, tiny_model, tokenizer, suffix
):
    write("in.jsonl", [{"messages": CHATS[0]}, {"messages": 7}, {"messages": CHATS[1]}])
    flags = ["--field", "messages", "--by", "sequence", "--top-k", 3, "-o", f"out.{suffix}"]
    assert cli("score", "in.jsonl", *flags).status == 1
    first, failed, second = read_output(f"out.{suffix}")
    assert not failed["input_ids"]
    for row, messages in zip([first, second], CHATS, strict=True):
        names = "input_ids", "scored", "logprobs", "top_ids", "top_logprobs"
        lists = [json.loads(row[n]) if isinstance(row[n], str) else row[n] for n in names]
        ids, scored = lists[0], np.array(lists[1])
        assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
        said = "".join(f"{m['content']}<|im_end|>" for m in messages if m["role"] == "assistant")
        assert tokenizer.decode(np.array(ids)[scored]) == said
        expected, rows = logprobs_of(tiny_model, ids)
        for n, (_, counts, logprob, top, odds) in enumerate(zip(*lists, strict=True)):
            if counts:
                assert logprob == pytest.approx(expected[n], abs=1e-4)
                assert top == np.argsort(-rows[n])[:3].tolist()
                assert odds == pytest.approx(rows[n, top], abs=1e-4)
            else:
                assert logprob is top is odds is None


def test_every_way_to_save_a_chat_gives_the_same_score(cli, lm):
    expected = lm.score(CHATS).to_pandas()["logprob"].tolist()
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    shared = [[{"from": speakers[m["role"]], "value": m["content"]} for m in c] for c in CHATS]
    parts = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in c] for c in CHATS]
    write("sharegpt.jsonl", [{"text": each} for each in shared])
    write("parts.jsonl", [{"text": each} for each in parts])
    write("string.jsonl", [{"text": json.dumps(each)} for each in CHATS])
    write_csv("json.csv", [["text"], *([json.dumps(each)] for each in CHATS)])
    pd.DataFrame({"text": CHATS}).to_csv("pandas.csv")
    named = [[CHATS[0][0] | {"language": "en"}, *CHATS[0][1:]], CHATS[1]]
    pd.DataFrame({"text": named}).to_parquet("in.parquet")
    for name in (
        "sharegpt.jsonl",
        "parts.jsonl",
        "string.jsonl",
        "json.csv",
        "pandas.csv",
        "in.parquet",
    ):
        assert [row["logprob"] for row in cli("score", name).results] == expected, name
    from_arrays = lm.score(pd.read_parquet("in.parquet")["text"])
    assert from_arrays.to_pandas()["logprob"].tolist() == expected
    assert (
        lm.perplexity(CHATS[0]).logprob
        == lm.score(CHATS[0]).to_pandas()["logprob"][0]
        == expected[0]
    )


def test_a_text_that_only_resembles_messages_stays_text(cli, lm):
    texts = ['[{"value": 3}]', "[1, 2]", '{"role": "user"}']
    write_csv("in.csv", [["text"], *zip(texts)])
    expected = lm.score(texts).to_pandas()["logprob"].tolist()
    assert [row["logprob"] for row in cli("score", "in.csv").results] == expected


def test_a_tools_column_applies(cli, tiny_model):
    function = {"name": "look", "parameters": {"type": "object"}}
    call = {"function": {"name": "look", "arguments": {"at": "sea"}}}
    called = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    shared = [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": json.dumps(call["function"])},
    ]
    rows = [
        {"text": called, "tools": [{"type": "function", "function": function}]},
        {"text": shared, "tools": json.dumps([function])},
        {"text": called, "tools": None},
    ]
    model = write_llama(Path("roomy"), max_position_embeddings=1024)
    results = cli("score", write("in.jsonl", rows), "--by", "sequence", "--model", model).results
    decode = AutoTokenizer.from_pretrained(tiny_model).decode
    assert results[0]["logprobs"] == results[1]["logprobs"]
    assert ['"parameters"' in decode(row["input_ids"]) for row in results] == [True, True, False]
    counted = decode(np.array(results[0]["input_ids"])[results[0]["scored"]])
    assert (
        counted
        == '<tool_call>\n{"name": "look", "arguments": {"at": "sea"}}\n</tool_call><|im_end|>'
    )


BAD = [
    ([{"role": "narrator", "content": "a"}], "role should be 'system'"),
    ([{"from": "robot", "value": "a"}], "is from 'robot', an unknown role"),
    (chat("a"), "no assistant's turn"),
    ([], "empty list"),
    ([{"role": "user", "text": "a"}, *chat("a", "b")], "text[0] has no content"),
    ([{"role": "user", "content": [{"type": "image"}]}], "Only text is supported"),
    (chat("sea " * 600, "a"), "The chat has"),
    (chat(*"ab" * 20_000), "The chat has 40,000 messages"),
    ([1, 10**6], "token id 1000000"),
    ("[{'role': 'user'}\n {'role': 'assistant'}]", "looks like a list"),
]


@pytest.mark.parametrize("command", ["score", "perplexity"])
def test_bad_rows_fail_alone_with_their_cause(cli, command):
    write("in.jsonl", [{"text": cell} for cell, _ in BAD] + [{"text": CHATS[1]}])
    finished = cli(command, "in.jsonl", "-o", "-")
    *failed, sound = finished.results
    for row, (_, cause) in zip(failed, BAD, strict=True):
        assert cause in row["error"]
    assert (finished.status, sound["tokens"]) == (1, 3)


def test_a_chat_is_never_windowed(lm):
    whole, small = (lm.score(CHATS, window=window) for window in (None, 4))
    for by in "word", "token", "sequence":
        assert whole.to_pandas(by).equals(small.to_pandas(by))


def test_the_words_of_a_chat_are_the_assistants_and_its_ends(lm, tiny_model, tokenizer):
    (item,) = scores = lm.score(CHATS[:1])
    words = scores.to_pandas("word")
    assert " ".join(words["word"]) == "Yes, the sea is calm. <|im_end|> né 雨 <|im_end|>"
    assert words["logprob"].sum() == pytest.approx(item.logprobs.sum(), rel=1e-6)
    _, rows = logprobs_of(tiny_model, item.input_ids.tolist())
    ends = [n for n in range(rows.shape[1]) if tokenizer.decode([n])[0].isspace() or n == 2]
    after = np.flatnonzero(item.scored)[words["tokens"][0]]
    expected = words["logprob"][0] + np.log(np.exp(rows[after, ends]).sum())
    assert words["corrected_logprob"][0] == pytest.approx(expected, abs=1e-4)


def test_ids_are_scored_as_they_are(cli, lm, tokenizer):
    ids = tokenizer.encode("the sea is calm")
    whole = tokenizer.apply_chat_template(CHATS[1])["input_ids"]
    write_csv("in.csv", [["input_ids"], [ids], [whole]])
    write("in.jsonl", [{"input_ids": ids}, {"input_ids": whole}])
    for name in "in.csv", "in.jsonl":
        text, trained = cli("score", name, "--field", "input_ids", "--by", "sequence").results
        assert (text["input_ids"], trained["input_ids"]) == ([0, *ids], whole)
        assert text["logprobs"] == [None, *lm.score("the sea is calm")[0].logprobs.tolist()]


@pytest.mark.parametrize(
    ("context", "text", "join", "before", "counted"),
    [
        ("The answer is", "no", None, "The answer is", " no"),
        ("The answer is ", "no", None, "The answer is", " no"),
        ("The answer is", " no", None, "The answer is", " no"),
        ("The answer is\n", "no", None, "The answer is\n", "no"),
        ("The answer is", "no", "\n", "The answer is\n", "no"),
        ('He said "', "no", None, 'He said "', "no"),
        ("今天", "下雨", None, "今天", "下雨"),
        ("the ke", "eper", "", "the ke", "eper"),
        ("", "no", None, "", "no"),
        ("The answer is", "", None, "The answer is", ""),
    ],
)
def test_a_context_conditions_and_does_not_count(
    lm, tiny_model, tokenizer, context, text, join, before, counted
):
    (item,) = lm.score([text], context=[context], join=join)
    assert item.input_ids.tolist() == [0, *tokenizer.encode(before), *tokenizer.encode(counted)]
    assert item.ids.tolist() == tokenizer.encode(counted)
    expected = logprobs_of(tiny_model, item.input_ids.tolist())[0][item.scored]
    assert item.logprobs == pytest.approx(expected, abs=1e-4)
    assert (item.text, item.offsets[:1].tolist()) == (text, [0] * bool(text))


def test_words_in_context_are_those_of_the_joined_text(lm):
    names = ["word", "tokens", "logprob", "corrected_logprob", "entropy"]
    joined = lm.score("The keeper counted the\u3000ships.").to_pandas("word")[names]
    own = lm.score("counted the\u3000ships.", context="The keeper").to_pandas("word")[names]
    assert own.equals(joined[2:].reset_index(drop=True))


def test_a_long_context_keeps_its_end_and_says_so(lm, tiny_model):
    with pytest.warns(UserWarning, match="context_cut"):
        (item,) = lm.score("the sea", context=CORPUS * 3)
    seen = item.input_ids[-1 - lm.max_context :].tolist()
    expected = logprobs_of(tiny_model, seen)[0][-len(item.ids) :]
    assert item.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_context_may_be_longer_than_the_default_window(lm, monkeypatch):
    whole = lm.score("the sea", context=CORPUS[:200])[0].logprobs
    monkeypatch.setattr("logitd._scoring.windows.DEFAULT_WINDOW", 8)
    assert lm.score("the sea", context=CORPUS[:200])[0].logprobs.tolist() == whole.tolist()
    assert lm.score("the sea", context=CORPUS[:200], window=8)[0].logprobs[0] != whole[0]


PROMPT = chat("hello", "there", "Is the sea calm?")
REPLY = {"role": "assistant", "content": "Yes"}


@pytest.mark.parametrize(
    ("context", "reply", "whole"),
    [
        (PROMPT, "Yes", [*PROMPT, REPLY]),
        (PROMPT, [REPLY], [*PROMPT, REPLY]),
        (PROMPT, [*PROMPT, REPLY], [*PROMPT, REPLY]),
        ("Is it?", [REPLY], chat("Is it?", "Yes")),
        ("Is it?", chat("Is it?", "Yes"), chat("Is it?", "Yes")),
        ("Be brief.", chat("Is it?", "Yes"), chat("Is it?", "Yes", system="Be brief.")),
    ],
)
def test_each_form_of_a_preference_set_counts_the_reply(lm, tokenizer, context, reply, whole):
    (item,), (expected,) = lm.score([reply], context=[context]), lm.score([whole])
    assert item.input_ids.tolist() == expected.input_ids.tolist()
    assert tokenizer.decode(item.ids) == "Yes<|im_end|>"
    assert item.logprobs.tolist() == expected.logprobs[-len(item.ids) :].tolist()


def test_ids_follow_the_generation_prompt(lm, tokenizer):
    (item,) = lm.score([[5, 6]], context=PROMPT)
    prompt = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True)["input_ids"]
    assert (item.input_ids.tolist(), item.ids.tolist()) == ([*prompt, 5, 6], [5, 6])


PAIRS = ["in.jsonl", "--context", "prompt", "--field", "chosen", "--field", "rejected"]


def pairs(count):
    contexts = [f"{n} {CORPUS[n : n + 400]}" for n in range(4)]
    return [
        {"id": n, "prompt": contexts[n % 4], "chosen": f"the sea {n}", "rejected": f"a fox {n}"}
        for n in range(count)
    ]


def test_each_field_gets_a_row_and_fails_alone(cli, lm):
    rows = pairs(3)
    write("in.jsonl", [*rows, rows[0] | {"chosen": None}])
    *results, failed, sound = cli("score", *PAIRS).results
    assert [(row["id"], row["field"]) for row in results] == [
        (n, name) for n in range(3) for name in ("chosen", "rejected")
    ]
    for row in *results, sound:
        assert row["logprob"] == lm.perplexity(row[row["field"]], context=row["prompt"]).logprob
    assert "chosen must be a string" in failed["error"]
    by_token = cli("score", *PAIRS, "--by", "token").results[0]
    assert by_token.keys().isdisjoint(["prompt", "chosen", "rejected"])


def test_a_context_is_computed_once_wherever_its_rows_stand(cli, tokenizer, monkeypatch):
    rows, computed = pairs(200), []
    close = LocalService.close
    monkeypatch.setattr(
        LocalService, "close", lambda s: (computed.append(s.stats()["tokens_computed"]), close(s))
    )
    write("in.jsonl", rows)
    # The cache holds one context, and not two.
    small = ["--max-context", 256, "--cache-memory", "250kB"]
    assert cli("score", *PAIRS, *small, "-o", "out.jsonl").status == 0
    texts = {row["prompt"] for row in rows} | {
        row[f] for row in rows for f in ("chosen", "rejected")
    }
    assert computed[-1] < 1.1 * sum(len(tokenizer.encode(text)) for text in texts)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_run_of_sequences_resumes_and_takes_new_rows(cli, name):
    flags = [*PAIRS, "--by", "sequence", "--top-k", 2]
    write("in.jsonl", pairs(12))
    cli("score", *flags, "-o", f"whole.{name}")
    write("in.jsonl", pairs(8))
    with interrupted_after(3):
        cli("score", *flags, "-o", name)
    assert "joined_by was null" in cli("score", *flags, "--join", "", "-o", name, "--resume").err
    assert "(6 kept from before)" in cli("score", *flags, "-o", name, "--resume").err
    write("in.jsonl", pairs(12))
    assert "(16 kept from before)" in cli("score", *flags, "-o", name, "--resume").err
    assert read_output(name) == read_output(f"whole.{name}")


def test_perplexity_and_compare_count_what_score_does(cli, lm, tiny_model):
    other = write_llama(Path("other"), seed=1)
    write(
        "in.jsonl",
        [{"q": PROMPT, "text": "Yes"}, {"q": "", "text": CHATS[0]}, {"q": "a", "text": "b"}],
    )
    texts, contexts = ["Yes", CHATS[0], "b"], [PROMPT, "", "a"]
    items, divergences = lm.score(texts, context=contexts), []
    for item in items:
        ours, theirs = (logprobs_of(m, item.input_ids.tolist())[1] for m in (tiny_model, other))
        divergences += (np.exp(ours) * (ours - theirs)).sum(1)[item.scored].tolist()
    total = json.loads(
        cli("perplexity", "in.jsonl", "--context", "q", "--json", "--html", "p.html").out
    )
    assert total["logprob"] == pytest.approx(sum(item.logprobs.sum() for item in items), rel=1e-6)
    flags = ["--context", "q", "--against", other, "--json", "--html", "c.html", "-o", "out.jsonl"]
    (found,) = json.loads(cli("compare", "in.jsonl", *flags).out)["candidates"]
    assert found["tokens"] == total["tokens"] == len(divergences)
    assert found["kl"]["mean"] == pytest.approx(np.mean(divergences), rel=1e-3)
    called = logitd.compare(tiny_model, other, texts, context=contexts, **SMALL)
    assert called.candidates[0].kl.mean == found["kl"]["mean"]


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("score", ["--field", "chosen", "--context", "promt"], "Did you mean 'prompt'?"),
        ("score", ["--field", "chosen", "--field", "refused"], "no column 'refused'"),
        ("score", ["--field", "chosen", "--field", "Chosen"], "names a column twice"),
        ("score", ["--field", "chosen", "--context", "chosen"], "cannot be its context"),
        ("score", ["--field", "chosen", "--join", " "], "--join follows a --context"),
        ("score", ["--field", "chosen", "--group", "item"], "no column 'item'"),
        ("score", ["--field", "chosen", "--group", "id", "--by", "token"], "cannot be --by token"),
        ("score", [*PAIRS[1:], "--group", "id"], "one text of one --field"),
        ("perplexity", PAIRS[1:], "--field is given twice"),
        ("compare", ["--field", "chosen", "--context", "q", "--against", "x"], "no column 'q'"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(cli, command, flags, cause):
    finished = cli(command, write("in.jsonl", pairs(2)), *flags, "--model", "./missing")
    assert (finished.status, finished.out) == (2, "")
    assert cause in finished.err


def test_python_names_the_bad_argument(lm):
    assert "`context` has 1 items, for 2" in refusal(lm.score, ["a", "b"], context=["c"]).message
    assert refusal(lm.score, "a", join=" ").param == "join"
    assert refusal(lm.score, [CHATS[0], chat("a")]).message.startswith("texts[1] has no assistant")
    assert "texts[0]: tools must be" in refusal(lm.score, CHATS, tools=["a", "b"]).message


@pytest.mark.parametrize("by", ["document", "sequence"])
def test_a_terminal_shows_each_field(cli, monkeypatch, by):
    write("in.jsonl", pairs(1))
    shown = on_screen(cli, monkeypatch, *PAIRS, "--by", by)
    assert shown.count("0 rejected") == shown.count("0 chosen") > 1
