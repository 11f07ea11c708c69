import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._interface.service import Route
from logitd._protocol.streams import fold
from tests.serving.helpers import HELLO, ask, read_stream, serve
from tests.support.tiny import EOS

SAYS = {"prompt": "Say:", "regex": "the keeper counted the ships", "max_tokens": 40, "logprobs": 0}


def stream(service, route, **body):
    return read_stream(service.submit(route, body | {"stream": True}))


@given(
    chat=st.booleans(),
    echo=st.booleans(),
    logprobs=st.sampled_from([None, 0, 2]),
    fields=st.fixed_dictionaries(
        {"seed": st.integers(0, 1000), "max_tokens": st.integers(1, 24), "n": st.integers(1, 4)},
        optional={
            "stop": st.lists(st.text("ethas \n", min_size=1, max_size=2), max_size=4),
            "top_k": st.just(2),
            "ignore_eos": st.booleans(),
            "logit_bias": st.just({str(EOS): 4}),
            "return_token_ids": st.booleans(),
            "prompt_logprobs": st.sampled_from([0, 3]),
            "measures": st.just(["entropy", "rank"]),
            "logprob_token_ids": st.just([EOS, 50]),
            "stop_token_ids": st.just(list(range(100, 140))),
            "min_tokens": st.integers(0, 8),
        },
    ),
)
def test_chunks_add_up_to_the_unstreamed_reply(service, chat, echo, logprobs, fields):
    fields["max_tokens"] += fields.get("min_tokens", 0)
    if chat:
        route, body = Route.CHAT, {"messages": HELLO, "top_logprobs": logprobs}
    else:
        route = Route.COMPLETIONS
        body = {"prompt": ["né 🙂", "", [40, 41]], "echo": echo, "logprobs": logprobs}
    whole = ask(service, route, **body, **fields)
    chunks = stream(service, route, **body, **fields, stream_options={"include_usage": True})
    folded = fold(chunks)
    assert folded["choices"] == whole["choices"]
    assert folded.get("prompt_logprobs") == whole.get("prompt_logprobs")
    assert folded["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert (folded["object"], folded["seed"]) == (whole["object"], whole["seed"])
    assert [len(chunk["choices"]) for chunk in chunks] == [1] * (len(chunks) - 1) + [0]
    endings = [c["index"] for k in chunks for c in k["choices"] if c["finish_reason"]]
    assert sorted(endings) == list(range(len(whole["choices"])))


def test_a_stream_that_only_scores_has_the_prompt(service):
    body = {"prompt": "né 🙂", "echo": True, "logprobs": 1, "max_tokens": 0, "n": 2}
    chunks = stream(service, Route.COMPLETIONS, **body)
    whole = ask(service, Route.COMPLETIONS, **body)
    assert [chunk["choices"][0] for chunk in chunks] == whole["choices"]


def test_generated_offsets_count_from_the_start_of_the_prompt(service):
    choice = ask(service, Route.COMPLETIONS, **SAYS | {"prompt": "né 🙂"})["choices"][0]
    logprobs, text = choice["logprobs"], "né 🙂" + choice["text"]
    assert len(logprobs["tokens"]) > 3
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert text[offset:].startswith(token)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_string_that_spans_tokens_is_cut_at_its_start(service, streamed):
    tokens = ask(service, Route.COMPLETIONS, **SAYS)["choices"][0]["logprobs"]["tokens"]
    at = tokens.index(" keeper")
    stop = "per" + tokens[at + 1] + tokens[at + 2][:-1]
    assert "".join(tokens[at : at + 3]).endswith(stop + tokens[at + 2][-1])
    body = SAYS | {"stop": stop}
    if streamed:
        choice = fold(stream(service, Route.COMPLETIONS, **body))["choices"][0]
    else:
        choice = ask(service, Route.COMPLETIONS, **body)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("the kee", "stop")
    assert choice["logprobs"]["tokens"] == tokens[: at + 1]


def test_text_that_only_looked_like_a_stop_string_is_sent(service):
    chunks = stream(service, Route.COMPLETIONS, **SAYS, stop=["keeper counts", "ships!"])
    assert fold(chunks)["choices"][0]["text"] == SAYS["regex"]


def test_no_part_of_a_filtered_phrase_is_sent(service, tiny_model, tmp_path):
    (tmp_path / "phrases.txt").write_text("PER Counted\n")
    body = SAYS | {"return_token_ids": True}
    with serve(tiny_model, content_filter=tmp_path / "phrases.txt") as filtered:
        choice = ask(filtered, Route.COMPLETIONS, **body)["choices"][0]
        assert fold(stream(filtered, Route.COMPLETIONS, **body))["choices"] == [choice]
        assert filtered.fingerprint != service.fingerprint
    assert (choice["text"], choice["finish_reason"]) == ("the kee", "content_filter")
    assert "".join(choice["logprobs"]["tokens"]) == "the"
    assert ask(service, Route.DETOKENIZE, tokens=choice["token_ids"]) == {"prompt": "the"}


def test_a_streamed_beam_search_adds_up_too(service):
    body = {"prompt": "The sea", "num_beams": 3, "n": 2, "max_tokens": 6, "logprobs": 1}
    choices = ask(service, Route.COMPLETIONS, **body)["choices"]
    assert fold(stream(service, Route.COMPLETIONS, **body))["choices"] == choices
    assert choices[0]["score"] >= choices[1]["score"]
