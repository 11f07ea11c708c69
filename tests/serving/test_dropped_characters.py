import pytest

from logitd import LanguageModel
from logitd._interface.service import Route
from tests.serving.helpers import SCORE, ask, refusal, serve
from tests.support.tiny import write_llama
from tests.text.variants import write_tokenizer_with_gaps

TEXT = " yes\x04\x06\x04"
SAID = [{"role": "user", "content": TEXT}]
ANSWERED = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": TEXT}]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    with serve(write_llama(folder, write_tokenizer=write_tokenizer_with_gaps)) as service:
        yield service


@pytest.fixture(scope="module")
def lm(service):
    return LanguageModel(service)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (Route.COMPLETIONS, {"prompt": ["fine", TEXT, TEXT], **SCORE}),
        (Route.CHAT, {"messages": SAID, "max_tokens": 1, "stream": True}),
        (Route.LOGLIKELIHOOD, {"prompt": TEXT, "continuations": ["a"]}),
        (Route.LOGLIKELIHOOD, {"prompt": "a", "continuations": ["b", TEXT]}),
        (Route.LOGLIKELIHOOD, {"messages": SAID, "continuations": ["a"]}),
        (Route.LOGLIKELIHOOD, {"messages": ANSWERED}),
        (Route.TOKENIZE, {"prompt": TEXT}),
        (Route.TOKENIZE, {"messages": SAID}),
    ],
)
def test_each_route_names_each_character_once(service, route, body):
    first, second = ask(service, route, **body)["warnings"]
    assert first["code"] == second["code"] == "dropped_characters"
    assert "U+0004" in first["message"]
    assert "U+0006" in second["message"]


def test_only_scored_bytes_count(lm, service):
    plain, damaged = lm.perplexity(" yes"), lm.perplexity(TEXT)
    assert (damaged.bytes, damaged.bits_per_byte) == (4, plain.bits_per_byte)
    assert (plain.warnings, len(damaged.warnings)) == (None, 2)
    assert lm.perplexity("<|endoftext|> yes").bits_per_byte == plain.bits_per_byte
    assert lm.perplexity("é\U00040000").bytes == 2 + 3
    assert ask(service, Route.TOKENIZE, prompt=TEXT)["dropped_bytes"] == 3


def test_a_continuation_of_nothing_else_is_refused(lm):
    assert r"\x04" in refusal(lm.loglikelihood, prompt="a", continuations=["\x04"]).message
