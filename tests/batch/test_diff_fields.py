"""`diff` on real results of every kind, with one value changed at a time."""

import copy
import json
import math
from pathlib import Path

import pytest

from tests.batch.support import batch, write
from tests.decisions.helpers import CALM, TEXT, choice, score
from tests.samplers.support import store
from tests.support.samplers import sampler
from tests.support.tiny import write_llama

DRAWN = {"max_tokens": 2, "seed": 1, "ignore_eos": True}
PROMPT = {"prompt": "the sea", **DRAWN}
CHAT = {"messages": [{"role": "user", "content": "hi"}], **DRAWN}
MEASURES = {"measures": ["entropy", "variance", "rank"], "logprob_token_ids": [9]}
FUNCTION = {"name": "sail", "parameters": {"type": "object", "properties": {}}, "strict": True}
CALLS = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
REPORTING = sampler(store(84, 1) + store(88, 16) + "(i32.store (i32.const 16) (i32.const 55))")
QUESTIONS = {
    "id": {"type": "noul", "instructions": "Calm?"},
    "usage": {"type": "choice", "instructions": "Which?", "criteria": {"rank": "a", "token": "b"}},
    "how": {"type": "score", "instructions": "How?", "criteria": ["low", "high"]},
}
REQUESTS = {
    "completion": ("completion", PROMPT | {"logprobs": 2, "return_token_ids": True}),
    "echo": ("completion", PROMPT | {"logprobs": 1, "echo": True}),
    "prompt_logprobs": ("completion", PROMPT | {"prompt_logprobs": 1}),
    "measures": ("completion", PROMPT | {"logprobs": 0, "echo": True, **MEASURES}),
    "enumerate": ("completion", PROMPT | {"enumerate": True, "n": 2, "max_nodes": 16}),
    "particles": ("completion", PROMPT | {"particles": 20, "regex": "[a-z]{2}"}),
    "several prompts": ("completion", PROMPT | {"prompt": ["a", "b"], "particles": 3}),
    "aggregate": ("completion", PROMPT | {"aggregate": True, "n": 3}),
    "beam": ("completion", PROMPT | {"use_beam_search": True, "n": 2}),
    "sampler": ("completion", PROMPT | {"sampler_wasm": REPORTING}),
    "chat": ("request", CHAT | {"logprobs": True, "top_logprobs": 2, **MEASURES}),
    "chat with ids": (
        "request",
        CHAT | {"return_token_ids": True, "prompt_logprobs": 1, "top_k": 1},
    ),
    "tool calls": (
        "request",
        {"messages": CHAT["messages"], "tools": [{"type": "function", "function": FUNCTION}]}
        | CALLS,
    ),
    "response": (
        "responses",
        {"input": "hi", "max_output_tokens": 2, "seed": 1, "top_logprobs": 1}
        | {"return_token_ids": True, "metadata": {"id": "x"}},
    ),
    "response with calls": (
        "responses",
        {"input": "hi", "tools": [{"type": "function", **FUNCTION}], **CALLS},
    ),
    "loglikelihood": ("loglikelihood", {"prompt": "the", "continuations": [" sea", " was bad"]}),
    "decision": ("decision", {"input": TEXT, "questions": [CALM, choice("a", "b"), score(*"xy")]}),
    "failure": ("completion", {"prompt": [99999]}),
}
URLS = {
    "completion": "/v1/completions",
    "request": "/v1/chat/completions",
    "responses": "/v1/responses",
    "loglikelihood": "/v1/loglikelihood",
    "decision": "/v1/decisions",
}
TABLES = {
    "perplexity": ["perplexity"],
    "documents": ["score"],
    "words": ["score", "--by", "word"],
    "tokens": ["score", "--by", "token", "--top-k", 2],
    "classify": ["classify", "--labels", "calm,rough", "--prompt", "{text}:"],
    "compare": ["compare", "--against", "other"],
}
# Timings, usage, fingerprints, generated ids, paths and warnings.
EXEMPT = {
    *("ttft_ms", "total_ms", "decode_tps", "created", "created_at", "completed_at"),
    *("usage", "prompt_tokens", "completion_tokens", "prefix_reuse_tokens"),
    *("system_fingerprint", "id", "request_id", "file", "model", "warnings"),
}


def replayed(cli, *flags):
    lines = [
        batch("system one", "/v1/systemone", state=TEXT, questions=QUESTIONS),
        batch("tokenize", "/tokenize", prompt="the sea"),
        batch("detokenize", "/detokenize", tokens=[40]),
    ]
    for name, (kind, body) in REQUESTS.items():
        labels = {"metadata": {"id": 1, "usage": 0.5}}
        lines += [{"id": name, "t": 0.5, kind: body} | labels]
        lines += [batch(f"batched {name}", URLS[kind], **body) | labels]
    finished = cli("replay", write("in", lines), *flags)
    assert ", 2 failed" in finished.err, finished.out
    return finished.results


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    elif value is not None:
        yield path, value


def is_exempt(result, path):
    if path[:2] == ("response", "body"):
        path = path[2:]
    is_generated = path[-1] in ("id", "call_id") and path[-3:-2] in (("output",), ("tool_calls",))
    is_line = path == ("line",) and "id" in result
    return path[0] in EXEMPT or path == ("response", "request_id") or is_generated or is_line


def changed(result, path, value):
    """By as little as the value can change."""
    if isinstance(value, float):
        value = math.nextafter(value, 0.5 if value != 0.5 else 0)
    else:
        value = not value if isinstance(value, bool) else value + type(value)(1)
    result = holder = copy.deepcopy(result)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return result


def check_every_value(cli, result):
    """Each change is one line of a file, so that a result takes two runs of `diff`."""
    seen, unseen = [], []
    for path, value in leaves(result):
        matches_lines = path == ("custom_id" if "custom_id" in result else "id",)
        if not matches_lines and path != ("response", "status_code"):
            (unseen if is_exempt(result, path) else seen).append(changed(result, path, value))
    for lines, differing in (seen, len(seen)), (unseen, 0):
        write("a", [result] * len(lines))
        (found,) = cli("diff", "a", write("b", lines), "--json").results
        assert (found["matched"], found["differing"]) == (len(lines), differing), result
    assert seen


def test_any_one_value_of_a_replay_counts_unless_it_is_exempt(cli):
    results = replayed(cli)
    present = {path[-1] for result in results for path, _ in leaves(result)}
    assert present >= {"call_id", "arguments", "decoded_token", "unexplored", "log_evidence"}
    assert present >= {"count", "score", "variance", "noul", "spread", "sampler_result"}
    for result in results:
        check_every_value(cli, result)


@pytest.mark.parametrize("name", TABLES)
def test_any_one_value_of_a_row_counts_unless_it_is_exempt(cli, name):
    if name == "compare":
        write_llama(Path("other"), seed=1)
    # A user's columns may have the names of a reply's fields.
    row = {"id": "x", "text": "the sea was bad", "choices": [1, 2], "output": "", "response": "y"}
    assert cli(*TABLES[name], write("in.jsonl", [row]), "-o", "out.jsonl").status == 0
    check_every_value(cli, json.loads(Path("out.jsonl").read_text().splitlines()[-1]))


def test_bfloat16_differs_wherever_a_result_has_a_logprob_and_is_within_a_tolerance(cli):
    single, half = replayed(cli), replayed(cli, "--dtype", "bfloat16")
    for name in "prompt_logprobs", "enumerate", "chat with ids":
        for side, results in ("a", single), ("b", half):
            write(side, [result for result in results if result["id"] == name])
        (found,) = cli("diff", "a", "b", "--json").results
        assert (found["same"], found["first_differing_token"]) == (False, None), name
        assert 0 < found["largest_change"] < 0.2
        assert cli("diff", "a", "b", "--tolerance", 0.2).status == 0


def test_a_document_is_matched_whatever_its_folder(cli):
    for folder in "here", "there":
        Path(folder).mkdir()
        Path(folder, "note.txt").write_text("the sea")
        cli("perplexity", f"{folder}/note.txt", "-o", f"{folder}.jsonl")
    assert cli("diff", "here.jsonl", "there.jsonl").status == 0
