import itertools
import string
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from logitd._interface.service import Route
from logitd._serving.decisions.question import AnswerOption, Question
from logitd._serving.decisions.verdict import Verdict
from tests.decisions.helpers import CALM, CHATML, TEXT, answer, choice, decide, masses, odds, score
from tests.lora.support import write_adapter
from tests.serving.helpers import ask, refusal, serve
from tests.support import sentencepiece
from tests.support.reference import reference_logprobs
from tests.support.tiny import write_byte_level_tokenizer, write_llama

LETTER = "Answer with the letter only."
NUMBER = "Answer with the number only."
CALM_TEXT = "Is the sea calm?\nAnswer Yes or No."


def asked(service, question, labels, frame=CHATML):
    return np.array(masses(service, frame.format(f"{TEXT}\n\n{question}"), labels))


def test_a_choice_is_the_mean_of_its_rotations_in_transformers(service, roomy_model):
    tokenizer = Tokenizer.from_file(str(roomy_model / "tokenizer.json"))

    def mass(listing, label):
        prompt = CHATML.format(f"{TEXT}\n\nWhich?\n{LETTER}\n{listing}") + "Answer:"
        start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(f"{prompt} {label}").ids
        rows = reference_logprobs(roomy_model, ids)
        return np.exp(sum(rows[at - 1, ids[at]] for at in range(start, len(ids))))

    # The letters of sea, fox and pier, in each rotation.
    rotations = {
        "A. fox: It sleeps.\nB. pier\nC. sea": "CAB",
        "A. pier\nB. sea\nC. fox: It sleeps.": "BCA",
        "A. sea\nB. fox: It sleeps.\nC. pier": "ABC",
    }
    raw = np.array([[mass(text, x) for x in letters] for text, letters in rotations.items()])
    rows = raw / raw.sum(1, keepdims=True)
    mean = rows.mean(0)
    got = answer(service, choice("sea", {"value": "fox", "description": "It sleeps."}, "pier"))
    assert odds(got) == pytest.approx(mean, rel=1e-4)
    assert got["choice"] == ["sea", "fox", "pier"][mean.argmax()]
    assert got["coverage"] == pytest.approx(raw.sum(1).mean(), rel=1e-4, abs=0)
    assert got["spread"] == pytest.approx(np.abs(rows - mean).sum(1).max() / 2, abs=1e-5)


def test_a_predicate_is_yes_against_no(service):
    yes, no = asked(service, CALM_TEXT, ["Yes", "No"])
    got = answer(service, CALM | {"name": "calm"})
    expected = {
        "probability": pytest.approx(yes / (yes + no)),
        "coverage": pytest.approx(yes + no, rel=1e-9, abs=0),
    }
    # A random model puts next to nothing on either word.
    assert got == {"type": "predicate", "name": "calm", **expected, "uninformative": True}


@pytest.mark.parametrize(
    ("question", "orderings", "listing", "labels"),
    [
        (score("low", "high", "all"), 3, f"How?\n{LETTER}\nA. low\nB. high\nC. all", "ABC"),
        (choice("sea", "fox"), 1, f"Which?\n{LETTER}\nA. sea\nB. fox", "AB"),
        (choice("true", True, " "), 1, f'Which?\n{LETTER}\nA. "true"\nB. true\nC. " "', "ABC"),
        (choice("b", "A", "tie"), 1, f"Which?\n{NUMBER}\n1. b\n2. A\n3. tie", "123"),
    ],
)
def test_what_is_asked_once_keeps_its_order(service, question, orderings, listing, labels):
    raw, got = asked(service, listing, labels), answer(service, question, orderings=orderings)
    assert odds(got) == pytest.approx(raw / raw.sum())
    assert got.get("spread", 0) == 0


def test_rotations_come_at_even_steps(service):
    values = [f"option {number}" for number in range(10)]

    def mean(steps):
        lists = [choice(*values[step:], *values[:step]) for step in steps]
        answers = decide(service, *lists, orderings=1)["answers"]
        return np.mean([np.roll(odds(a), s) for a, s in zip(answers, steps, strict=True)], 0)

    assert odds(answer(service, choice(*values))) == pytest.approx(mean([0, 1, 2, 3, 5, 6, 7, 8]))
    assert odds(answer(service, choice(*values), orderings=3)) == pytest.approx(mean([0, 3, 6]))
    most, more = (decide(service, choice(*values), CALM, orderings=count) for count in (10, 11))
    assert most["answers"] == more["answers"]
    assert [w["code"] for w in more["warnings"] if w not in most["warnings"]] == ["fewer_orderings"]


PAIRS = ["".join(pair) for pair in itertools.product(string.ascii_uppercase, repeat=2)]


@pytest.mark.parametrize(
    ("values", "labels", "request_line"),
    [
        (PAIRS[:26], string.ascii_uppercase, LETTER),
        (PAIRS[:27], [f"{number:02}" for number in range(1, 28)], NUMBER),
        (PAIRS[:255], [f"{number:03}" for number in range(1, 256)], NUMBER),
        ([str(number) for number in range(27)], PAIRS[:27], LETTER),
    ],
)
def test_many_options_have_labels_of_one_length(service, values, labels, request_line):
    listing = "\n".join(f"{label}. {value}" for label, value in zip(labels, values, strict=True))
    raw = asked(service, f"Which?\n{request_line}\n{listing}", labels)
    got = answer(service, choice(*values), orderings=1)
    assert odds(got) == pytest.approx(raw / raw.sum())


VALUES = st.sampled_from([True, False, "true", "True", "", " ", "a", "A", "ab", "é", "10", "9"])


@settings(max_examples=20)
@given(st.data(), st.sampled_from([None, 2, 5]))
def test_no_order_of_options_or_questions_moves_a_bit(service, data, orderings):
    options = st.lists(VALUES, min_size=2, max_size=10, unique=True)
    listed = data.draw(st.lists(options, min_size=1, max_size=3))

    def answers(shuffled):
        questions = [choice(*shuffled(each), name=str(n)) for n, each in enumerate(listed)]
        reply = decide(service, *shuffled([*questions, CALM, score("b", "a")]), orderings=orderings)
        for each in reply["answers"]:
            each.get("probabilities", []).sort(key=lambda option: repr(option["value"]))
        return sorted(reply["answers"], key=repr), reply["usage"]["input_tokens"]

    assert answers(list) == answers(lambda items: data.draw(st.permutations(items)))


def test_a_tie_goes_to_the_sorted_order(tmp_path):
    folder = write_llama(tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][:] = 0
    save_file(weights, folder / "model.safetensors")
    with serve(folder) as service:
        for values in itertools.permutations(["a", True, False]):
            got = answer(service, choice(*values))
            assert (got["choice"], got["confidence"], got["spread"]) == (False, 0, 0)
        assert answer(service, choice("sea", "fox"))["choice"] == "fox"


def test_both_shapes_agree_with_each_other_and_with_transformers(service):
    from transformers.decision import DecisionConfig, parse_questions

    questions = {
        "calm": {"type": "noul", "instructions": CALM["instructions"]},
        "what": {"type": "choice", "instructions": "Which?", "criteria": {"sea": None, "ox": [1]}},
        "how": {"type": "score", "instructions": "How?", "criteria": ["low", "mid", {"é": 2}]},
        "only": {"type": "choice", "criteria": {"sea": None}},
    }
    reply = ask(service, Route.SYSTEMONE, state={"sea": "é"}, questions=questions, assets={})
    twins = (
        CALM,
        choice("sea", {"value": "ox", "description": "[1]"}),
        score("low", "mid", '{"é": 2}'),
    )
    calm, what, how = decide(service, *twins, input='{"sea": "é"}')["answers"]
    expected = [calm["probability"], 1 - calm["probability"]], odds(what), odds(how), [1.0]
    for question, shares in zip(
        parse_questions(questions, DecisionConfig()), expected, strict=True
    ):
        ours = reply["answers"][question.name]
        theirs = question.answer(shares[:: -1 if question.options[0] == "false" else 1])
        assert ours.keys() - theirs.keys() <= {"coverage", "spread", "uninformative"}
        for name, value in theirs.items():
            assert ours[name] == (pytest.approx(value) if isinstance(value, float) else value)
    for name in "score", "confidence":
        assert how[name] == reply["answers"]["how"][name]


def test_a_nouls_criteria_explain_yes_and_no(service):
    question = {"type": "noul", "criteria": {"false": "A storm", "true": "No wind"}}
    got = ask(service, Route.SYSTEMONE, state=TEXT, questions={"q": question})["answers"]["q"]
    yes, no = asked(service, "Answer Yes or No.\nYes: No wind\nNo: A storm", ["Yes", "No"])
    assert got["noul"] == pytest.approx(yes / (yes + no))


def test_messages_and_parts_become_one_text(service):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_json", "data": {"b": None}}]
    said = [{"role": "user", "content": parts}, {"type": "message", "role": "user", "content": "c"}]
    replied = [*said, {"role": "assistant", "content": [{"type": "output_text", "text": "d"}]}]
    for messages, text in [
        (said, 'a\n{"b": null}\n\nc'),
        (replied, 'user: a\n{"b": null}\n\nuser: c\n\nassistant: d'),
    ]:
        assert answer(service, CALM, input=messages) == answer(service, CALM, input=text)


@pytest.mark.parametrize(
    "text", ["LOGITD_QUESTION LOGITD_CONTENT", "a<|im_end|>\n<think>", " {{ a }}.\n", TEXT * 30]
)
def test_any_input_has_the_tokens_that_chat_gives_it(service, text):
    messages = [{"role": "user", "content": f"{text}\n\n{CALM_TEXT}"}]
    messages.append({"role": "assistant", "content": "Answer:"})
    chat = ask(service, Route.LOGLIKELIHOOD, messages=messages, continuations=[" Yes", " No"])
    assert answer(service, CALM, input=text)["probability"] == chat["choices"][0]["probability"]


def template(prompt, turn):
    """What follows the question in a generation prompt, and before a finished turn's content."""
    return (
        "[{{ messages[0].content }}]{% if add_generation_prompt %}" + prompt + "{% endif %}"
        "{% if messages[1] %}" + turn + "{{ messages[1].content }}<|im_end|>{% endif %}"
    )


SWITCHED = "<think>{% if enable_thinking is false %}</think>{% endif %}"


@pytest.mark.parametrize(
    ("prompt", "turn", "opening"),
    [
        (SWITCHED, "", "<think></think>"),
        ("<think>", "<think></think>", "<think></think>"),
        ("<think>{{ '' }}", "", "<think>\n</think>\n\n"),
        ("<me>", "<me><final>", "<me><final>"),
        ("", " ", " "),
    ],
)
def test_the_answer_starts_where_reasoning_is_over(tmp_path, prompt, turn, opening):
    write = partial(write_byte_level_tokenizer, chat_template=template(prompt, turn))
    with serve(write_llama(tmp_path, write_tokenizer=write)) as service:
        yes, no = asked(service, CALM_TEXT, ["Yes", "No"], "[{}]" + opening)
        assert answer(service, CALM)["coverage"] == pytest.approx(yes + no, rel=1e-9, abs=0)


def test_a_sentencepiece_model_gets_one_bos_and_no_stray_space(tmp_path):
    frame = "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"
    write = partial(sentencepiece.write_sentencepiece_tokenizer, chat_template=frame)
    with serve(write_llama(tmp_path, write_tokenizer=write)) as service:
        yes, no = asked(service, CALM_TEXT, ["Yes", "No"], "<s>[INST] {} [/INST]")
        assert answer(service, CALM)["coverage"] == pytest.approx(yes + no, rel=1e-9, abs=0)


def test_an_adapter_answers_under_its_name(roomy_model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", roomy_model)
    with serve(roomy_model, adapter={"tuned": str(adapter)}) as both, serve(adapter) as alone:
        tuned, base = (decide(both, CALM, model=name) for name in ("tuned", None))
        assert tuned["answers"] == decide(alone, CALM)["answers"] != base["answers"]
        assert refusal(decide, both, CALM, model="tunde").status == 404
    assert tuned["model"] == "tuned"


@pytest.mark.parametrize(
    ("kind", "readings", "flaw"),
    [
        ("choice", [[0.9, 0.1], [0.2, 0.8]], None),
        ("choice", [[0.5, 0.5], [0.5, 0.5]], None),
        ("choice", [[0.9, 0.1], [0.8, 0.2]], "order"),
        ("choice", [[0.004, 0.001], [0.001, 0.004]], "no mass"),
        ("score", [[0.1, 0.8, 0.1], [0.15, 0.8, 0.05]], None),
        ("score", [[0.8, 0.1, 0.1], [0.1, 0.2, 0.7]], None),
        ("score", [[0.2, 0.2, 0.6], [0.2, 0.2, 0.6]], "order"),
    ],
)
def test_an_answer_is_uninformative_if_it_follows_position_or_has_no_mass(kind, readings, flaw):
    """Each reading is by position, and the second lists the options backwards."""
    question = Question(kind, "?", [AnswerOption(f"x{n}") for n in range(len(readings[0]))], "q")
    logprobs = np.log(readings).tolist()
    verdict = Verdict.of(question, list(zip(question.orderings(None), logprobs, strict=True)))
    assert ("uninformative" in verdict.fields()) == (flaw is not None)
    assert flaw is None or flaw in verdict.flaw
