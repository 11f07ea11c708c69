import functools

import pytest

from tests.serving.helpers import folded, load, refusal
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CHAT_TEMPLATE, write_byte_level_tokenizer, write_llama
from tests.text.variants import update

IDS = {"max_tokens": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """Its BOS is `<|im_start|>`."""
    folder = write_llama(tmp_path_factory.mktemp("chatty"))
    update(folder / "tokenizer_config.json", bos_token="<|im_start|>")
    with load(folder) as lm:
        yield lm


@pytest.mark.parametrize(
    ("given", "token", "name"),
    [(None, 0, "<|endoftext|>"), ("<|im_start|>", 1, "<|im_start|>"), (2, 2, "<|im_end|>")],
)
def test_a_text_is_scored_after_the_token_that_its_result_names(chatty, encode, given, token, name):
    (expected,) = chatty.loglikelihood(prompt=[token], continuations=[encode("the sea")]).choices
    document = chatty.perplexity("the sea", prefix_token=given)
    scored = chatty.loglikelihood(prompt="", continuations=["the sea"], prefix_token=given)
    completed = chatty.complete(prompt="", prefix_token=given, **IDS)
    streamed = folded(chatty, [[]], prefix_token=given, max_tokens=1)
    added = chatty.complete(prompt=[7], prefix_token=given, add_bos=True, **IDS)
    assert added.choices[0].prompt_token_ids == [token, 7]
    assert chatty.score("a", prefix_token=given).to_pandas().prefix_token_id[0] == token
    assert document.logprob == scored.choices[0].logprob == expected.logprob
    assert completed.choices[0].prompt_token_ids == [token]
    for reply in document, scored, completed, streamed, added:
        assert (reply.prefix_token, reply.prefix_token_id) == (name, token)
        assert reply.warnings is None


def test_it_goes_before_any_prompt_and_only_a_special_one_is_never_doubled(lm, encode):
    for prompt, prefix, expected in [
        ("the sea", "\n", encode("\n") + encode("the sea")),
        ("\nthe", "\n", encode("\n") + encode("\nthe")),
        ([7, 8], 2, [2, 7, 8]),
        ("<|im_end|>the", "<|im_end|>", [2, *encode("the")]),
    ]:
        reply = lm.complete(prompt=prompt, prefix_token=prefix, **IDS)
        assert reply.choices[0].prompt_token_ids == expected


BOS_IN_EACH_TURN = "{% for m in messages %}{{ bos_token }}[{{ m.content }}]{% endfor %}"
SEPARATOR_ENDS_TURNS = CHAT_TEMPLATE.replace("im_end", "endoftext")


@pytest.mark.parametrize(
    ("template", "named", "prefix", "later"),
    [
        (CHAT_TEMPLATE, {"bos_token": "<|endoftext|>"}, 0, []),
        (CHAT_TEMPLATE, {"bos_token": None}, 0, []),
        (None, {"bos_token": None}, 0, []),
        (SEPARATOR_ENDS_TURNS, {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}, 0, []),
        (BOS_IN_EACH_TURN, {"bos_token": "<|im_start|>"}, 1, [1]),
        ("{{ bos_token }}" + CHAT_TEMPLATE, {"bos_token": "<|endoftext|>"}, 0, [0]),
    ],
)
def test_the_default_and_what_later_windows_start_with(tmp_path, template, named, prefix, later):
    write = functools.partial(write_byte_level_tokenizer, chat_template=template)
    folder = write_llama(tmp_path, write_tokenizer=write)
    update(folder / "tokenizer_config.json", **named)
    ids = list(range(10, 20))
    with load(folder) as lm:
        (text,) = lm.score([ids], window=6)
        windows = [([prefix], ids[:6]), ([*later, *ids[3 + len(later) : 6]], ids[6:])]
        expected = [lm.loglikelihood(a, [b]).choices[0].token_logprobs for a, b in windows]
    assert text.logprobs.tolist() == expected[0] + expected[1]


def test_a_window_needs_room_beside_its_bos(tmp_path):
    with load(write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer)) as lm:
        assert refusal(lm.score, "the sea", window=1).param == "window"
        pairs = lm.score([[7, 8, 9]], window=2)[0].logprobs.tolist()
        assert pairs[2] == lm.loglikelihood([1, 8], [[9]]).choices[0].logprob


def test_a_small_cache_changes_no_score(tiny_model, lm):
    short, long = "the sea", "the sea " * 100
    with load(tiny_model, cache_memory="100kB") as small:
        assert small.max_context < len(lm.tokenize(long))
        assert small.perplexity(short) == lm.perplexity(short)
        for call in small.perplexity, small.score:
            assert "--cache-memory" in refusal(call, long).message


@pytest.mark.parametrize("given", ["two tokens", "", -1, 420, True, 1.5, [0]])
def test_anything_but_one_token_is_refused_by_name(lm, given):
    for error in [
        refusal(lm.perplexity, "the sea", prefix_token=given),
        refusal(lm.complete, prompt="", prefix_token=given),
    ]:
        assert error.param.startswith("prefix_token")


def test_it_contradicts_no_bos(lm):
    assert refusal(lm.complete, prompt="a", prefix_token=0, add_bos=False).param == "prefix_token"
