import numpy as np
import pytest

from tests.batch.support import batch, mixed_lines, scored, write
from tests.support.tiny import write_llama


def completion(tokens, logprobs, top="the", **labels):
    alternatives = [None if value is None else {top: -0.1} for value in logprobs]
    given = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": alternatives}
    return {**labels, "choices": [{"text": "".join(tokens), "logprobs": given}]}


def ranked(*logprobs, **labels):
    return {**labels, "choices": [{"tokens": ["x"], "token_logprobs": [x]} for x in logprobs]}


@pytest.fixture
def diff(cli):
    def run(a, b, *flags):
        finished = cli("diff", write("a", a), write("b", b), "--json", *flags)
        (found,) = finished.results
        assert finished.status == (0 if found["same"] else 1)
        return found

    return run


def test_two_runs_are_the_same_in_any_order_and_whatever_their_timings(cli, diff):
    write("in", mixed_lines(30))
    found = diff(cli("replay", "in").results, cli("replay", "in", "--no-timings").results[::-1])
    assert (found["same"], found["matched"], found["largest_change"]) == (True, 30, 0)


def test_the_changes_between_two_models_are_measured(cli, diff):
    chat = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "max_tokens": 1}
    forced = batch("c", "/v1/chat/completions", **chat, logit_bias={"70": 100})
    write("in", [scored("the keeper counted the ships"), forced])
    runs = [
        cli("replay", "in", *flags).results for flags in ([], ["--model", write_llama("m", seed=1)])
    ]
    a, b = (
        [
            *text["choices"][0]["logprobs"]["token_logprobs"][1:],
            reply["response"]["body"]["choices"][0]["logprobs"]["content"][0]["logprob"],
        ]
        for text, reply in runs
    )
    changes = np.abs(np.subtract(a, b))
    found = diff(*runs)
    assert (found["differing"], found["logprobs"]) == (2, len(changes))
    assert found["mean_change"] == pytest.approx(changes.mean())
    assert found["largest_change"] == changes.max()


def test_the_tolerance(diff):
    a = [completion(["a", "b", "c"], [None, -1.0, -2.0], id="x")]
    b = [completion(["a", "b", "c"], [None, -1.0, -2.25], top="a", id="x")]
    assert diff(a, b)["largest_change_at"] == {"id": "x", "choice": 0, "position": 2}
    assert not diff(a, b, "--tolerance", 0.24)["same"]
    within = diff(a, b, "--tolerance", 0.25)
    assert (within["same"], within["changed_top_tokens"]) == (True, 2)


def test_a_changed_winner_differs_at_any_tolerance(diff):
    found = diff(
        [ranked(-1.0, -1.1), ranked(-1, -2)],
        [ranked(-1.1, -1.0), ranked(-1, -2.5)],
        "--tolerance",
        1,
    )
    assert (found["same"], found["changed_winners"], found["differing"]) == (False, 1, 1)


def test_changed_winners_are_listed_first_or_alone(cli, diff):
    a = [ranked(-1, -2, id=n) for n in range(60)]
    b = [ranked(-3 if n >= 35 else -1.5, -2, id=n) for n in range(60)]

    def listed(*arguments):
        return [difference["id"] for difference in diff(*arguments)["differences"]]

    assert listed(a[:38], b[:38]) == [35, 36, 37, *range(17)]
    assert listed(a[:35], b[:35], "--flips") == []
    assert listed(a, b) == list(range(35, 55))
    assert listed(a, b, "--flips") == list(range(35, 60))
    table = cli("diff", "a", "b", "--flips").out
    assert (table.count("the winner is"), table.count("token_logprobs")) == (25, 0)


def test_logprobs_after_a_differing_token_are_not_compared(diff):
    a = completion(["a", "b", "c"], [-1.0, -1.0, -1.0], line=4)
    found = diff([a], [completion(["a", "x", "c"], [-1.0, -5.0, -9.0], line=4)])
    expected = {"line": 4, "choice": 0, "position": 1, "a": "b", "b": "x"}
    assert found["first_differing_token"] == expected
    assert (found["logprobs"], found["largest_change"]) == (1, 0)


def test_lines_match_by_id_else_by_line(diff):
    a = [
        ranked(-1, id="x", line=1),
        ranked(-2, id="x", line=2),
        ranked(-3, line=3),
        ranked(-4, line=4),
    ]
    b = [
        ranked(-3, line=3),
        ranked(-1, id="x", line=8),
        ranked(-2, id="x", line=9),
        ranked(-4, id=4),
    ]
    found = diff(a, b)
    assert (found["matched"], found["differing"]) == (3, 0)
    assert (found["only_in_a"], found["only_in_b"]) == ([{"line": 4}], [{"id": 4}])


def test_a_failure_and_a_text_without_logprobs_are_compared(diff):
    a = [{"error": "long", "status": 400, "code": "too_long"}, {"choices": [{"text": "a"}]}]
    found = diff(a, [ranked(-1), {"choices": [{"text": "b"}]}])
    assert found["differing"] == 2
    assert found["differences"][0]["reason"] == "A failed (400 too_long) and B succeeded"


def test_a_logprob_that_became_null_differs(diff):
    assert not diff([ranked(-1.0)], [ranked(None)], "--tolerance", 9)["same"]


def test_the_table(cli):
    finished = cli(
        "diff", write("a", [ranked(-1, -2, id="q")]), write("b", [ranked(-3, -2, id="q")])
    )
    rows = [" ".join(row.split()) for row in finished.out.splitlines()]
    assert rows[0] == "The results differ."
    assert "largest change 2 at id 'q', choice 0, token 0" in rows
    assert "id 'q', the winner is choice 0 in A and choice 1 in B" in rows


@pytest.mark.parametrize("line", [scored("a request"), {"choices": [3]}, ranked("x"), '{"cut'])
def test_a_line_that_is_no_result_is_named(cli, line):
    finished = cli("diff", write("a", [ranked(-1)]), write("b", [ranked(-1), line]))
    assert finished.status == 2
    assert "b, line 2:" in finished.err


def test_replies_with_no_choices_are_compared_whole(cli):
    for name, text in ("a", "the sea"), ("b", "a ship"):
        lines = [batch("same", "/tokenize", prompt="x"), batch("other", "/tokenize", prompt=text)]
        cli("replay", write("in", lines), "-o", name)
    (found,) = cli("diff", "a", "b", "--json").results
    assert (found["matched"], [each["id"] for each in found["differences"]]) == (2, ["other"])


def test_a_field_that_only_one_result_has_is_passed_over(diff):
    plain = {"choices": [{"text": "a"}]}
    assert diff([plain], [{"choices": [{"text": "a", "token_ids": [4]}], "seed": 1}])["same"]


CALL = {"id": "x", "function": {"name": "sail", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"choices": [{"message": {}}]}, {"choices": [{"message": {"tool_calls": [CALL]}}]}),
        ({"choices": [{"message": {"reasoning_content": "hm"}}]}, {"choices": [{"message": {}}]}),
        ({"answers": {"p": {"noul": 0.9}}}, {"answers": {"q": {"noul": 0.9}}}),
        ({"choices": []}, {"output": []}),
        ({"choices": []}, {"choices": [{"text": "a"}]}),
        ({"choices": [], "metadata": {"x": 0.5}}, {"choices": [], "metadata": {"x": 0.6}}),
        ({"choices": [{"count": 5}]}, {"choices": [{"count": 6}]}),
    ],
)
def test_what_no_tolerance_excuses(diff, a, b):
    assert not diff([a], [b], "--tolerance", 9)["same"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"answers": [{"probability": 0.99}]}, {"answers": [{"probability": 0.999}]}),
        ({"perplexity": 700.0}, {"perplexity": 7000.0}),
        ({"label": "x", "coverage": 1, "p_y": 1e-5}, {"label": "x", "coverage": 1, "p_y": 1e-6}),
    ],
)
def test_probabilities_and_perplexities_are_compared_by_their_logs(diff, a, b):
    assert not diff([a], [b], "--tolerance", 2.30)["same"]
    assert diff([a], [b], "--tolerance", 2.31)["same"]


def test_the_winner_of_an_enumeration_is_its_first_text(diff):
    yes, no = ({"text": text, "logprob": -1.0} for text in ("yes", "no"))
    found = diff([{"choices": [yes, no]}], [{"choices": [no, yes]}])
    assert found["differences"] == [{"line": 1, "reason": 'the winner is "yes" in A and "no" in B'}]
    assert found["logprobs"] == 0


def test_a_chat_is_compared_up_to_its_first_differing_token(diff):
    def chat(thought, logprob):
        entries = [{"token": "a", "logprob": -1.0}, {"token": thought, "logprob": logprob}]
        logprobs = {"content": [{"token": "z", "logprob": logprob}], "reasoning_content": entries}
        return {"choices": [{"logprobs": logprobs}]}

    found = diff([chat("b", -1.0)], [chat("c", -7.0)])
    assert (found["logprobs"], found["largest_change"]) == (1, 0)
    reason = "choices[0].logprobs.reasoning_content[1] is 'b' in A and 'c' in B"
    assert found["differences"][0]["reason"] == reason


def test_the_timings_of_a_remote_llama_cpp_are_passed_over(diff):
    def line(ms):
        body = {"choices": [], "timings": {"prompt_ms": ms}}
        return {"custom_id": "x", "response": {"status_code": 200, "body": body}}

    assert diff([line(1.5)], [line(2.5)])["same"]
