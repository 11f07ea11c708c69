"""Responses as lines of a replay file, our own and Batch's."""

from pathlib import Path

from openai.types.responses import Response

from tests.batch.support import batch, jsonl, write

BODY = {"input": "Is the sea calm?", "max_output_tokens": 6, "ignore_eos": True, "top_logprobs": 1}


def lines(**fields):
    return [{"responses": BODY | fields}, batch("b", "/v1/responses", **BODY, **fields)]


def test_results_are_those_of_chat_and_the_same_in_every_run(cli):
    chat = {"messages": [{"role": "user", "content": BODY["input"]}], "max_tokens": 6, "seed": 1}
    write("in", [*lines(seed=1), {"request": chat | {"ignore_eos": True}}])
    first = cli("replay", "in", "--no-timings")
    own, batched, expected = first.results
    response = Response.model_validate(batched["response"]["body"])
    assert own["output"] == response.to_dict()["output"]
    assert response.output_text == expected["choices"][0]["message"]["content"]
    assert (own["prompt_tokens"], own["completion_tokens"]) == (expected["prompt_tokens"], 6)
    assert cli("replay", "in", "--no-timings").out == first.out


def test_an_unseeded_line_tells_the_seed_that_repeats_it_and_diff_compares_them(cli):
    own, batched = cli("replay", write("in", lines())).results
    seeds = own["seed"], batched["response"]["body"]["seed"]
    Path("first").write_text(jsonl([own, batched]))
    cli("replay", write("in", [lines(seed=seeds[0])[0], lines(seed=seeds[1])[1]]), "-o", "again")
    assert cli("diff", "first", "again").status == 0
    cli("replay", write("in", lines(seed=1, temperature=2)), "-o", "other")
    assert cli("diff", "first", "other").status == 1
