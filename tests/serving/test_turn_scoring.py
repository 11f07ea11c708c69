"""An assistant's turn is scored where the template writes it. Ids are the reference."""

import functools

import pytest
from tokenizers import Tokenizer

from tests.serving.helpers import HELLO, SCORE, load, refusal
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import write_byte_level_tokenizer, write_llama
from tests.text.variants import write_prepending_tokenizer

# One template for each tokenizer, whose `style` chooses among the habits of real ones.
CHATML = """\
{% for m in messages %}
{{- '<|im_start|>' + m.role }}
{%- set text = m.content %}
{%- if m.role != 'assistant' %}{{ '\\n' + text }}
{%- elif style == 'channel' %}
{{- '<|final|>' + text }}
{%- elif loop.last %}
{%- set thought, _, answer = text.rpartition('</think>') %}
{%- set thought = m.reasoning_content or thought.removeprefix('<think>') %}
{{- '\\n<think>' + thought + '</think>\\n\\n' + answer | trim }}
{%- else %}{{ '\\n' + text }}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant' + {'open': '\\n<think>', 'channel': ''}.get(style, '\\n') }}
{%- endif %}"""
INSTRUCT = """\
{{ bos_token }}{% for m in messages %}
{%- if m.role == 'user' %}
{%- set first = messages[0] %}
{%- set system = first.content + '\\n' if loop.last and first.role == 'system' else '' %}
{{- '[INST] ' + system + m.content + close }}
{%- elif m.role == 'assistant' %}{{ gap + m.content | trim + eos_token }}
{%- endif %}{% endfor %}"""
ASKED = "<|im_start|>user\nIs the sea calm?<|im_end|>\n<|im_start|>assistant"
NO_THOUGHT = ASKED + "\n<think></think>\n\n"


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


class Scorer:
    def __init__(self, lm, folder):
        self.lm = lm
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def ids(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def check(self, choice, before, text):
        """The choice has the last tokens of the two as one text, and they spell `text`."""
        assert "".join(choice.tokens) == text
        whole = self.lm.complete(prompt=self.ids(before + text), **SCORE).choices[0].logprobs
        assert choice.tokens == whole.tokens[-len(choice.tokens) :]
        assert choice.token_logprobs == whole.token_logprobs[-len(choice.tokens) :]

    def choices(self, messages, kwargs, **body):
        return self.lm.loglikelihood(messages=messages, chat_template_kwargs=kwargs, **body).choices


def scorer_for(factory, write, template):
    write = functools.partial(write, chat_template=template)
    folder = write_llama(factory.mktemp("turns"), write_tokenizer=write)
    with load(folder) as lm:
        yield Scorer(lm, folder)


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    yield from scorer_for(tmp_path_factory, write_byte_level_tokenizer, CHATML)


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    yield from scorer_for(tmp_path_factory, write_sentencepiece_tokenizer, INSTRUCT)


@pytest.fixture(scope="module")
def prepending(tmp_path_factory):
    yield from scorer_for(tmp_path_factory, write_prepending_tokenizer, INSTRUCT)


@pytest.mark.parametrize(
    ("style", "before"),
    [("closed", NO_THOUGHT), ("open", NO_THOUGHT), ("channel", ASKED + "<|final|>")],
)
def test_what_comes_before_the_content_is_context(chatml, style, before):
    kwargs = {"style": style}
    continuations = ["the sea", chatml.ids("the sea")]
    for choice in [
        *chatml.choices([*HELLO, answer("the sea")], kwargs),
        *chatml.choices(HELLO, kwargs, continuations=continuations),
    ]:
        chatml.check(choice, before, "the sea")
    (ended,) = chatml.choices(HELLO, kwargs, continuations=["no"], add_eos=True)
    chatml.check(ended, before, "no<|im_end|>")


def test_each_turn_is_written_as_the_last(chatml):
    first, second = chatml.choices([*HELLO, answer("no"), *HELLO, answer("the sea")], {})
    chatml.check(first, NO_THOUGHT, "no")
    chatml.check(second, f"{ASKED}\nno<|im_end|>\n{NO_THOUGHT}", "the sea")


def test_content_is_trimmed_only_where_the_template_trims_it(chatml):
    trimmed, blank = chatml.choices(HELLO, {}, continuations=[" no\n", " "])
    chatml.check(trimmed, NO_THOUGHT, "no")
    assert (trimmed.text, blank.tokens) == (" no\n", [" "])
    (kept,) = chatml.choices(HELLO, {"style": "channel"}, continuations=[" no\n"])
    chatml.check(kept, ASKED + "<|final|>", " no\n")


def test_reasoning_is_context_unless_it_is_in_the_content_or_alone(chatml):
    (choice,) = chatml.choices([*HELLO, answer("no", reasoning_content="well")], {})
    chatml.check(choice, ASKED + "\n<think>well</think>\n\n", "no")
    (choice,) = chatml.choices(HELLO, {}, continuations=["<think>well</think>no"])
    chatml.check(choice, ASKED + "\n<think>", "well</think>\n\nno")
    (choice,) = chatml.choices([*HELLO, answer(None, reasoning_content="well")], {})
    chatml.check(choice, ASKED + "\n<think>", "well</think>\n\n")


def test_a_prefill_is_continued_as_one_text(chatml):
    (choice,) = chatml.choices([*HELLO, answer("It is ")], {}, continuations=["the sea"])
    chatml.check(choice, NO_THOUGHT + "It is", " the sea")


@pytest.mark.parametrize("text", ["the sea", "7"])
def test_a_space_before_the_content_is_part_of_its_first_word(instruct, text):
    kwargs = {"close": " [/INST]", "gap": " "}
    for choice in [
        *instruct.choices([*HELLO, answer(text)], kwargs),
        *instruct.choices(HELLO, kwargs, continuations=[text, f" {text}"]),
    ]:
        instruct.check(choice, "<s>[INST] Is the sea calm? [/INST]", f" {text}")


def test_so_is_a_space_that_the_tokenizer_adds(prepending):
    (choice,) = prepending.choices(HELLO, {"close": "</s>", "gap": ""}, continuations=["the"])
    ids = prepending.ids("<s>[INST] Is the sea calm?</s>the")
    (expected,) = prepending.lm.loglikelihood(prompt=ids[:-1], continuations=[ids[-1:]]).choices
    assert (choice.tokens, choice.logprob) == ([" the"], expected.logprob)


def test_a_system_message_that_a_reply_would_push_out_stays(instruct):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, answer("the sea")]
    (choice,) = instruct.choices(messages, {"close": " [/INST]", "gap": " "})
    instruct.check(choice, "<s>[INST] Be brief.\nIs the sea calm? [/INST]", " the sea")


def test_a_turn_needs_a_message_before_it(chatml):
    assert refusal(chatml.choices, [answer("no")], {}).param == "messages[0]"
