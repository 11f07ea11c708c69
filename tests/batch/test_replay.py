import gzip
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from logitd._interface.service import Route
from tests.batch.support import LOGITD, batch, jsonl, mixed_lines, scored, started, write
from tests.support.reference import reference_logprobs
from tests.support.tiny import write_llama

TIMINGS = {"prefix_reuse_tokens", "ttft_ms", "total_ms", "decode_tps"}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "seed": 7, "max_tokens": 6}


def test_a_completion_without_a_length_is_scored(cli, tiny_model):
    ids = [5, 70, 300, 41]
    finished = cli("replay", write("in", [scored(ids, id="a", session="s", t=1.5)]))
    (result,) = finished.results
    assert finished.status == 0
    assert [result[name] for name in ("line", "id", "session", "t")] == [1, "a", "s", 1.5]
    assert (result["prompt_tokens"], result["completion_tokens"]) == (4, 0)
    assert "seed" not in result
    first, *rest = result["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    expected = reference_logprobs(tiny_model, ids)[range(3), ids[1:]]
    np.testing.assert_allclose(rest, expected, atol=1e-4)


def test_sampling_fields_without_a_length_draw_a_warning_that_is_printed_once(cli):
    sampled = {"prompt": "a", "temperature": 0.8, "n": 2}
    bodies = [sampled, sampled, sampled | {"max_tokens": 0}, {"prompt": "a", "top_p": None}]
    finished = cli("replay", write("in", [{"completion": body} for body in bodies]), "-o", "out")
    first, second, *others = map(json.loads, Path("out").read_text().splitlines())
    (warning,) = first["warnings"]
    assert "`max_tokens` is needed for `n`, `temperature`" in warning["message"]
    assert (second["warnings"], finished.status) == ([warning], 0)
    assert not any("warnings" in result for result in others)
    assert finished.err.count(warning["message"]) == 1
    assert warning["message"] in cli("replay", "in", "-o", "out", "--resume").err


def test_a_result_has_its_replys_warnings(cli, tmp_path):
    model = write_llama(tmp_path / "model")
    body = {"prompt": "", "max_tokens": 4, "min_tokens": 4, "regex": "a"}
    lines = [{"completion": body}, {"completion": body | {"stream": True}}, batch("b", **body)]
    finished = cli("replay", write("in", lines), "--model", model)
    plain, streamed, batched = finished.results
    for reply in plain, streamed, batched["response"]["body"]:
        assert [warning["code"] for warning in reply["warnings"]] == ["below_min_tokens"]
        assert reply["prefix_token"] == "<|endoftext|>"
    assert finished.err.count("warning:") == 1


def test_only_the_first_few_warnings_of_a_kind_are_printed(cli):
    names = [write(f"{number}.csv", ["Title", "id,text", "1,a"]) for number in range(30)]
    finished = cli("perplexity", *names)
    assert finished.err.count("warning:") == 8


def test_a_batch_url_has_any_usual_spelling(cli):
    urls = ["/chat/completions", "v1/chat/completions/", "https://host/v1/chat/completions", "/v1/"]
    lines = [batch("same", url, **CHAT) for url in ["/v1/chat/completions", *urls]]
    finished = cli("replay", write("in", lines))
    first, *others = (result["response"]["body"]["choices"] for result in finished.results)
    assert others == [first] * 4


def test_no_output_has_a_character_at_which_python_splits_lines(cli):
    text = "a\u2028b\u2029c\x85d"
    write("in.jsonl", [scored(text, id=text, text=text), batch(text, prompt=text, echo=True)])
    write("none", [])
    cli("replay", "in.jsonl", "-o", "out", "--ignore-unknown-fields")
    outputs = [
        Path("out").read_text(),
        cli("perplexity", "in.jsonl", "--json").out,
        cli("perplexity", "in.jsonl", "-o", "-").out,
        cli("diff", "out", "none", "--json").out,
    ]
    for output in outputs:
        assert text.encode("unicode_escape").decode().replace("x85", "u0085") in output
        assert output.splitlines() == output.split("\n")[:-1]


def test_choices_are_those_of_the_service(cli, service):
    bodies = {
        "request": (Route.CHAT, CHAT),
        "completion": (Route.COMPLETIONS, {"prompt": "the", "max_new_tokens": 3, "seed": 7}),
        "loglikelihood": (Route.LOGLIKELIHOOD, {"prompt": "a", "continuations": [" b", " c"]}),
    }
    lines = [{kind: body} for kind, (_, body) in bodies.items()]
    lines.append({"request": CHAT | {"stream": True}})
    results = cli("replay", write("in", lines)).results
    expected = [service.submit(*pair).result()["choices"] for pair in bodies.values()]
    assert [result["choices"] for result in results] == [*expected, expected[0]]
    assert [result["streamed"] for result in results] == [False, False, False, True]
    assert [result.get("seed") for result in results] == [7, 7, None, 7]
    assert {result["system_fingerprint"] for result in results} == {service.fingerprint}
    assert results[3]["completion_tokens"] == results[0]["completion_tokens"] > 0
    assert all(result.keys() >= TIMINGS for result in results)
    assert 0 < results[0]["ttft_ms"] <= results[0]["total_ms"]


def test_results_come_in_order_of_t(cli):
    nanoseconds = 1_800_000_000_000_000_000
    moments = [2, None, nanoseconds + 1, -1, 2.0, 0, nanoseconds, 0.5]
    results = cli("replay", write("in", [scored("a b", t=t) for t in moments])).results
    assert [result["line"] for result in results] == [4, 2, 6, 8, 1, 5, 7, 3]


def test_a_line_that_is_too_long_fails_alone(cli):
    lines = [scored("a b"), scored([7] * 600, id="long"), scored("x" * 9000), scored("c d")]
    finished = cli("replay", write("in", lines), "--max-body-size", "8kB")
    good, long, large, last = finished.results
    assert finished.status == 1
    assert "choices" in good
    assert "choices" in last
    assert (long["id"], long["status"], long["code"]) == ("long", 400, "context_length_exceeded")
    assert (large["line"], large["status"]) == (3, 413)
    assert "4 lines, 2 failed." in finished.err


def test_a_malformed_line_is_named_with_its_cause(cli):
    causes = {
        "null": "this is null",
        '{"completion": {"prompt": "cut sh': "not valid JSON",
        '{"request": {}, "completion": {}}': "has request and completion",
        '{"id": "a"}': "has none",
        '{"completoin": {}}': "Did you mean completion?",
        '{"requested_at": 1}': "It takes id, session",
        '{"prompt": "a"}': 'Wrap it: {"completion"',
        '{"completion": "a"}': "is a string",
        '{"t": "1", "completion": {}}': "t must be a number",
        '{"completion": {"prompt": ' + "[" * 200 + "]" * 200 + "}}": "nested",
    }
    finished = cli("replay", write("in", ["# a comment", "", *causes]))
    assert finished.status == 1
    for number, (result, cause) in enumerate(zip(finished.results, causes.values(), strict=True)):
        assert (result["line"], result["status"]) == (number + 3, 400)
        assert cause in result["error"]
        assert "choices" not in result


def test_unknown_fields_can_be_ignored(cli):
    write("in", [scored("a b", answer=1)])
    assert cli("replay", "in").status == 1
    assert cli("replay", "in", "--ignore-unknown-fields").status == 0


def test_batch_lines_get_batch_results(cli, service):
    lines = [
        batch("chat", "/v1/chat/completions", **CHAT),
        batch("refused", prompt="a", top_p=7),
        batch("nowhere", "/v1/moderations", input="a"),
        batch("not scored", prompt="a", ignore_eos=True),
    ]
    finished = cli("replay", write("in", lines))
    results = finished.results
    assert finished.status == 1
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in lines]
    assert all(result.keys() == {"id", "custom_id", "response", "error"} for result in results)
    assert [result["error"] for result in results] == [None] * 4
    assert [result["response"]["status_code"] for result in results] == [200, 400, 400, 200]
    chat, refused, nowhere, plain = (result["response"]["body"] for result in results)
    assert chat["choices"] == service.submit(Route.CHAT, CHAT).result()["choices"]
    assert (refused["error"]["param"], nowhere["error"]["param"]) == ("top_p", "url")
    assert plain["usage"]["completion_tokens"] == 16


def test_without_timings_the_output_is_the_same_however_it_ran(cli):
    write("in", mixed_lines(60))
    together = cli("replay", "in", "--no-timings")
    one_by_one = cli("replay", "in", "--no-timings", "--max-queue-depth", 0, "--threads", 2)
    assert together.out == one_by_one.out
    assert len(together.results) == 60
    assert not any(TIMINGS & result.keys() for result in together.results)


def test_scattered_lines_share_their_prefix_in_a_small_cache(cli):
    prefixes = np.random.default_rng(0).integers(3, 420, (40, 200)).tolist()
    lines = [scored([*prefix, 3 + ending, 9]) for ending in range(8) for prefix in prefixes]
    finished = cli("replay", write("in", lines), "--cache-memory", "1MB")
    reused = sum(result["prefix_reuse_tokens"] for result in finished.results)
    assert reused >= 0.97 * 40 * 7 * 200
    assert f"{reused / (320 * 202):.0%} of prompts reused" in finished.err


def test_standard_input_may_be_gzip(cli):
    lines = list(mixed_lines(10))
    piped = subprocess.run(
        [*LOGITD, "replay", "-", "--no-timings"],
        input=gzip.compress(jsonl(lines).encode("utf-16")),
        capture_output=True,
    )
    assert piped.stdout.decode() == cli("replay", write("in", lines), "--no-timings").out != ""


def test_a_reader_that_leaves_ends_the_run_quietly(cli):
    with started("replay", write("in", mixed_lines(600)), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert "pipe" not in process.stderr.read().lower()
        assert process.wait() == 141


def test_an_empty_input_gives_an_empty_output(cli):
    assert cli("replay", write("in", []), "-o", "out").status == 0
    assert Path("out").read_bytes() == b""


def test_the_example_runs(cli):
    example = Path(__file__).parents[2] / "examples" / "score.jsonl"
    finished = cli("replay", example)
    assert finished.status == 0
    ids = [json.loads(line)["id"] for line in example.read_text().splitlines()]
    assert [result["id"] for result in finished.results] == ids


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing: No such file"),
        (["."], "Is a directory"),
        (["in", "--model", "./no/model"], "no/model"),
        (["in", "--cache-memory", "lots"], "not a size"),
        (["in", "--workers", "2"], "needs --ray"),
        (["in", "--resume"], "-o OUT"),
        (["in", "-o", "no/out"], "no folder"),
        (["in", "-o", "out.gz"], "plain text"),
        (["in", "-o", "out", "--resume", "--overwrite"], "Pass one"),
    ],
)
def test_a_mistake_gets_a_message(cli, arguments, cause):
    write("in", [scored("a")])
    finished = cli("replay", *arguments)
    assert (finished.status, finished.out) == (2, "")
    assert cause in finished.err


def test_a_result_repeats_its_metadata_whatever_it_is(cli):
    values = [{"a": [1, None, "é"]}, None, 0, "x", 2**70]
    lines = [scored("a"), scored([99999]), batch("b", prompt="a", max_tokens=1), {"typo": 1}]
    write("in", [line | {"metadata": value} for value in values for line in lines] + [scored("a")])
    *results, plain = cli("replay", "in").results
    assert [result["metadata"] for result in results] == [v for v in values for _ in lines]
    assert ["error" in result for result in results[:2]] == [False, True]
    assert "metadata" not in plain


def test_a_result_has_all_that_its_reply_says(cli):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    lines = [
        {"loglikelihood": {"prompt": "a", "continuations": ["b"]}},
        {"request": chat | {"prompt_logprobs": 0}},
        {"input": "hi"},
    ]
    likelihood, reply, bare = cli("replay", write("in", lines)).results
    assert likelihood["coverage"] > 0
    assert reply["prompt_logprobs"][0] is None
    assert '{"responses": {...}}' in bare["error"]


@pytest.mark.parametrize("method", [{"enumerate": True}, {"particles": 50}], ids=str)
def test_a_line_that_asks_for_true_odds_needs_no_length(cli, service, method):
    body = {"prompt": "The sea", "regex": "is|was", "n": 2, "seed": 1, **method}
    result = json.loads(cli("replay", write("in.jsonl", [{"completion": body}])).out)
    reply = service.submit(Route.COMPLETIONS, body).result()
    shared = reply.keys() - {"id", "object", "created", "model", "usage"}
    assert {name: result[name] for name in shared} == {name: reply[name] for name in shared}
