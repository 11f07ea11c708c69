import functools

import pytest

from tests.service.helpers import HELLO, SCORE, load, refusal
from tests.support.tiny import write_byte_level_tokenizer, write_llama
from tests.text.variants import update

IDS = {"max_tokens": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """Its BOS is `<|im_start|>`."""
    folder = write_llama(tmp_path_factory.mktemp("chatty"))
    update(folder / "tokenizer_config.json", bos_token="<|im_start|>")
    with load(folder) as lm:
        yield lm


def codes(reply):
    return [warning.code for warning in reply.warnings or ()]


@pytest.mark.parametrize(
    ("given", "token", "name"),
    [(None, 1, "<|im_start|>"), ("<|endoftext|>", 0, "<|endoftext|>"), (0, 0, "<|endoftext|>")],
)
def test_a_text_is_scored_after_the_token_that_its_result_names(chatty, encode, given, token, name):
    (expected,) = chatty.loglikelihood(prompt=[token], continuations=[encode("the sea")]).choices
    document = chatty.perplexity("the sea", prefix_token=given)
    scored = chatty.loglikelihood(prompt="", continuations=["the sea"], prefix_token=given)
    completed = chatty.complete(prompt="", prefix_token=given, **IDS)
    streamed = chatty.complete(prompt=[[]], prefix_token=given, max_tokens=1, stream=True)
    assert document.logprob == scored.choices[0].logprob == expected.logprob
    assert completed.choices[0].prompt_token_ids == [token]
    for reply in document, scored, completed, streamed:
        assert (reply.prefix_token, reply.prefix_token_id) == (name, token)
        assert codes(reply) == ["bos_opens_turn"] * (given is None)


def test_it_goes_before_any_prompt_and_only_a_special_one_is_never_doubled(lm, encode):
    for prompt, prefix, expected in [
        ("the sea", "\n", encode("\n") + encode("the sea")),
        ("\nthe", "\n", encode("\n") + encode("\nthe")),
        ([7, 8], 2, [2, 7, 8]),
        ("<|im_end|>the", "<|im_end|>", [2, *encode("the")]),
    ]:
        reply = lm.complete(prompt=prompt, prefix_token=prefix, **IDS)
        assert reply.choices[0].prompt_token_ids == expected


def test_only_a_bos_that_is_added_and_opens_a_turn_draws_the_warning(chatty, lm):
    assert codes(chatty.complete(prompt="the sea", add_bos=True, **SCORE)) == ["bos_opens_turn"]
    assert not codes(chatty.complete(prompt="the sea", **SCORE))
    assert not codes(chatty.chat(messages=HELLO, add_bos=True, max_tokens=1))
    assert not codes(chatty.perplexity("the sea", prefix_token="<|im_start|>"))
    assert not codes(lm.perplexity("the sea"))


def test_a_bos_before_each_question_is_still_the_start_of_a_text(tmp_path):
    template = "{% for m in messages %}{{ bos_token }}[{{ m.content }}]{% endfor %}"
    write = functools.partial(write_byte_level_tokenizer, chat_template=template)
    with load(write_llama(tmp_path, write_tokenizer=write)) as lm:
        assert not codes(lm.perplexity("the sea"))


@pytest.mark.parametrize("given", ["two tokens", "", -1, 420, True, 1.5, [0]])
def test_anything_but_one_token_is_refused_by_name(lm, given):
    for error in [
        refusal(lm.perplexity, "the sea", prefix_token=given),
        refusal(lm.complete, prompt="", prefix_token=given),
    ]:
        assert error.param.startswith("prefix_token")


def test_it_contradicts_no_bos(lm):
    assert refusal(lm.complete, prompt="a", prefix_token=0, add_bos=False).param == "prefix_token"
