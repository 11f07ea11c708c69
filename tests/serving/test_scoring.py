import functools
import math
import time

import numpy as np
import psutil
import pytest

from logitd._interface.service import Passage, Route
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.serving.helpers import HELLO, SCORE, ask, load, name_bytes, refusal, serve
from tests.support.reference import reference_logprobs
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CORPUS, EOS, VOCAB_SIZE, write_byte_level_tokenizer, write_llama

IDS = [40, 300, 7, 261, 90, 333]
PROMPT = "<|im_start|>user\nIs the sea calm?<|im_end|>\n<|im_start|>assistant\n"


def expected(model, ids, start=1):
    rows = reference_logprobs(model, ids)
    return pytest.approx([rows[i - 1, ids[i]] for i in range(start, len(ids))], abs=1e-4)


def scored(lm, prompt, **fields):
    return lm.complete(prompt=prompt, **SCORE | fields).choices[0]


def test_a_generated_end_of_sequence_has_an_entry_and_no_text(lm, tiny_model):
    choice = scored(lm, IDS, max_tokens=1, logit_bias={EOS: 100})
    assert [len(column) for column in choice.logprobs.model_dump().values()] == [7] * 4
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == expected(tiny_model, [*IDS, EOS])
    assert (choice.text, choice.finish_reason) == (scored(lm, IDS).text, "stop")
    assert choice.logprobs.tokens[-1] == "<|im_end|>"


def test_no_alternatives_still_gives_each_token_its_own_logprob(lm, tiny_model):
    logprobs = scored(lm, IDS, logprobs=0).logprobs
    assert logprobs.token_logprobs[1:] == expected(tiny_model, IDS)
    own = zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    assert logprobs.top_logprobs[1:] == [{token: value} for token, value in own][1:]


def test_the_whole_vocabulary_can_be_asked_for(lm):
    for top in scored(lm, IDS, logprobs=VOCAB_SIZE).logprobs.top_logprobs[1:]:
        assert len(top) == VOCAB_SIZE
        assert math.fsum(map(math.exp, top.values())) == pytest.approx(1, abs=1e-5)
    assert refusal(scored, lm, IDS, logprobs=VOCAB_SIZE + 1).param == "logprobs"


def test_split_characters_have_distinct_keys_and_character_offsets(lm):
    text = "\n“né” 🙂 東京"
    logprobs = scored(lm, text, logprobs=20).logprobs
    assert {len(top) for top in logprobs.top_logprobs[1:]} <= {20, 21}
    pieces = list(map(name_bytes, logprobs.tokens))
    assert b"".join(pieces) == text.encode()
    before = [b"".join(pieces[:i]).decode(errors="ignore") for i in range(len(pieces))]
    assert logprobs.text_offset == list(map(len, before))


def test_sentencepiece_keys_keep_their_space_and_a_larger_k_extends_a_smaller(tmp_path):
    with load(write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer)) as lm:
        four, ten, everything = (
            scored(lm, "the keeper counted the ships", logprobs=k).logprobs.top_logprobs[1:]
            for k in (4, 10, VOCAB_SIZE)
        )
    assert {"the", " the"} <= everything[0].keys()
    assert len(everything[0]) == VOCAB_SIZE
    assert all(few.items() <= more.items() for few, more in zip(four, ten, strict=True))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_cached_tokens_keep_their_logprobs(tiny_model, order):
    prompts = [[IDS, [*IDS[:4], 11, 12]][i] for i in order]
    with load(tiny_model) as lm:
        first, fork, again = (lm.complete(prompt=p, **SCORE) for p in [*prompts, prompts[0]])
        wider = scored(lm, prompts[0], logprobs=5).logprobs
    assert again.choices == first.choices
    assert fork.choices[0].logprobs.token_logprobs[1:] == expected(tiny_model, prompts[1])
    assert wider.token_logprobs == first.choices[0].logprobs.token_logprobs
    assert {len(top) for top in wider.top_logprobs[1:]} <= {5, 6}
    cached = [r.usage.prompt_tokens_details.cached_tokens for r in (first, fork, again)]
    assert cached[:2] == [0, 4]
    assert cached[2] >= len(IDS) - 1


def test_choices_are_numbered_by_prompt_then_by_draw(lm):
    prompts, body = ["the sea", "", "a book", "the sea is"], {"n": 2, "seed": 3, "max_tokens": 3}
    together = lm.complete(prompt=prompts, **SCORE | body)
    alone = [c for prompt in prompts for c in lm.complete(prompt=prompt, **SCORE | body).choices]
    assert [c.index for c in together.choices] == list(range(8))
    assert [(c.text, c.logprobs) for c in together.choices] == [(c.text, c.logprobs) for c in alone]


def test_a_tokenizer_that_adds_bos_adds_one(tmp_path, encode):
    write = functools.partial(write_byte_level_tokenizer, adds_bos=True)
    ids = {"max_tokens": 1, "return_token_ids": True}
    with load(write_llama(tmp_path, write_tokenizer=write)) as lm:
        for prompt, add_bos, wanted in [
            ("the sea", None, [0, *encode("the sea")]),
            ("<|endoftext|>the sea", None, [0, *encode("the sea")]),
            ("the sea", False, encode("the sea")),
            (IDS, None, IDS),
            (IDS, True, [0, *IDS]),
        ]:
            assert scored(lm, prompt, add_bos=add_bos, **ids).prompt_token_ids == wanted
        assert lm.chat(messages=HELLO, **ids).choices[0].prompt_token_ids == [0, *encode(PROMPT)]
        choice = scored(lm, "the sea")
    assert (choice.text, choice.logprobs.text_offset[:2]) == ("the sea", [0, 0])


def test_an_empty_prompt_starts_from_bos_unless_that_is_forbidden(lm):
    assert scored(lm, "", return_token_ids=True).prompt_token_ids == [0]
    assert refusal(scored, lm, "", add_bos=False).param == "prompt"


def test_scoring_holds_no_array_of_tokens_by_vocabulary(tmp_path):
    tokens, vocabulary, process = 2048, 150_000, psutil.Process()
    sizes = {"vocab_size": vocabulary, "hidden_size": 16, "max_position_embeddings": tokens}
    with serve(write_llama(tmp_path, **sizes)) as service:
        ask(service, Route.COMPLETIONS, prompt=IDS, **SCORE)
        before = peak = process.memory_info().rss
        call = service.submit(Route.COMPLETIONS, {"prompt": list(range(tokens)), **SCORE})
        while not call.finished:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
        assert len(call.result()["choices"][0]["logprobs"]["tokens"]) == tokens
    assert peak - before < tokens * vocabulary * 4 / 10


@pytest.mark.parametrize(("prompt", "text"), [("The answer is no", "t"), ('{"ok":"', '"}')])
def test_a_token_never_spans_the_join(lm, tiny_model, encode, prompt, text):
    choice = lm.loglikelihood(prompt=prompt, continuations=[text]).choices[0]
    assert "".join(choice.tokens) == choice.text == text
    ids = encode(prompt)
    assert choice.token_logprobs == expected(tiny_model, ids + encode(text), len(ids))


def test_a_trailing_space_belongs_to_the_continuation(lm):
    moved, plain = (
        lm.loglikelihood(prompt=prompt, continuations=[text]).choices[0].token_logprobs
        for prompt, text in [("Is the ", "sea"), ("Is the", " sea")]
    )
    assert moved == plain


def test_loglikelihood_sums_normalises_and_knows_the_greedy_path(lm, tiny_model):
    greedy = lm.complete(prompt=IDS, max_tokens=3, temperature=0, return_token_ids=True)
    path = greedy.choices[0].token_ids
    continuations = [[*path[:2], (path[2] + 1) % VOCAB_SIZE], path, path[:1]]
    choices = lm.loglikelihood(prompt=IDS, continuations=continuations).choices
    assert [choice.is_greedy for choice in choices] == [False, True, True]
    for choice, ids in zip(choices, continuations, strict=True):
        assert choice.token_logprobs == expected(tiny_model, IDS + ids, len(IDS))
        assert choice.logprob == pytest.approx(sum(choice.token_logprobs))
    other, whole, start = (math.exp(choice.logprob) for choice in choices)
    shares = [other / start, whole / start, (start - other - whole) / start]
    assert [choice.probability for choice in choices] == pytest.approx(shares)


def test_a_continuation_that_is_given_twice_counts_once(lm):
    once, twice = (
        lm.loglikelihood(prompt=IDS, continuations=given) for given in ([[7], [8]], [[7], [8], [7]])
    )
    seven, eight = (choice.probability for choice in once.choices)
    assert [c.probability for c in twice.choices] == pytest.approx([seven / 2, eight, seven / 2])
    assert twice.coverage == pytest.approx(once.coverage)


def test_the_turns_of_a_chat_have_no_probability(lm):
    turns = [*HELLO, {"role": "assistant", "content": "Yes"}] * 2
    choices = lm.loglikelihood(messages=turns).model_dump()["choices"]
    assert [choice["probability"] for choice in choices] == [None, None]


def test_add_eos_scores_the_end_of_the_turn(lm, tiny_model, encode):
    choice = lm.loglikelihood(messages=HELLO, continuations=["billing"], add_eos=True).choices[0]
    ids = [*encode(PROMPT), *encode("billing"), EOS]
    assert choice.token_logprobs == expected(tiny_model, ids, len(encode(PROMPT)))


def test_without_continuations_each_assistant_turn_is_scored(lm):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [*HELLO, {"role": "assistant", "content": "Yes"}, *HELLO]
    messages.append({"role": "assistant", "tool_calls": [call]})
    turns = lm.loglikelihood(messages=messages).choices
    assert turns[0].text == "Yes"
    assert turns[1].text == '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for turn, before in zip(turns, (messages[:1], messages[:3]), strict=True):
        alone = lm.loglikelihood(messages=before, continuations=[turn.text]).choices[0]
        assert turn.token_logprobs == alone.token_logprobs


@pytest.mark.parametrize("context", [{"prompt": "Q:"}, {"messages": HELLO}])
def test_too_many_tokens_to_score_are_refused_before_any_is_made(tiny_model, monkeypatch, context):
    continuations = [f"{number} {CORPUS[:200]}" for number in range(600)]
    with load(tiny_model, max_entries=10_000) as lm:
        assert len(lm.loglikelihood(**context, continuations=continuations[:2]).choices) == 2
        exactly = refusal(lm.loglikelihood, **context, continuations=continuations[:150])
        monkeypatch.delattr(Tokenizer, "encode")
        at_once = refusal(lm.loglikelihood, **context, continuations=continuations)
    for error in exactly, at_once:
        assert (error.code, error.param) == ("too_many_entries", "continuations")
        assert "--max-entries" in error.message


def test_each_overflow_says_that_the_prompt_is_too_long(lm):
    for error in [
        refusal(lm.complete, prompt=[5] * 600),
        refusal(lm.loglikelihood, prompt=[5] * 500, continuations=[[5] * 20]),
        refusal(lm.perplexity, "the sea", window=600),
    ]:
        assert error.code == "context_length_exceeded"
        assert "prompt is too long" in error.message


def test_passages_are_scored_from_their_start(service, tiny_model):
    ids = np.array(IDS, np.int32)
    late, empty = service.score([Passage(ids, 4), Passage(ids, 6)], 2).result()
    assert late.logprobs.tolist() == expected(tiny_model, IDS, 4)
    assert (late.top_ids.shape, empty.top_ids.shape) == ((2, 2), (0, 2))


def test_tokenize_and_detokenize(service, encode):
    assert ask(service, Route.TOKENIZE, prompt="")["tokens"] == []
    assert ask(service, Route.TOKENIZE, messages=HELLO)["tokens"] == encode(PROMPT)
    assert ask(service, Route.DETOKENIZE, tokens=encode("né 🙂")) == {"prompt": "né 🙂"}
    assert refusal(ask, service, Route.DETOKENIZE, tokens=[2**40]).param == "tokens"
