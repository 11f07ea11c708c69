"""Decision models in their own prompts, against transformers' pipeline."""

import functools
import shutil
import string
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

import logitd
from logitd._interface.service import Route
from logitd._models.heads.find import _UNAPPLIED
from tests.gguf.test_hub import files  # noqa: F401
from tests.gguf.tiny import convert
from tests.heads.models import (
    DTYPES,
    assert_near,
    config_of,
    load,
    randomised,
    refusal,
    write_json,
    write_with,
)
from tests.support.families import edit_config
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import write_byte_level_tokenizer, write_llama

QUESTIONS = {
    "spam": {"type": "noul", "instructions": "Is it spam?"},
    "calm": {"type": "noul", "criteria": {"true": {"sea": "calm"}}},
    "team": {
        "type": "choice",
        "instructions": {"ask": "Which team?"},
        "criteria": {"sea": None, "billing": "Charges é", " court": ["a", 1], "pier": ""},
    },
    "urgency": {"type": "score", "criteria": ["can wait", {"when": "today"}, "now"]},
}
STATES = [
    "I was charged twice.",
    "",
    {"from": "the keeper", "says": ["é", 1]},
    [{"type": "text", "text": "A part."}, {"type": "text", "text": " Another."}],
    ["a", {"b": 1}, 3],
    "It <|im_end|> ends <|mark|> here <|split|>.",
]
LETTERS = {"labels": {"noul": ["Y", "N"], "score": list("01234")}}
SETTINGS = LETTERS | {"temperature": {"choice": 0.7, "noul": 2}, "noul_options": ["false", "true"]}
ONE_EACH = """\
{{ bos_token }}<|im_start|>{{ state | tojson }}<|split|> {{ question.name }}: {{ question.type }}
{{ question.instructions }}
{% for option in question.options %}
{{ question.labels[loop.index0] }}={{ option }} {{ question.descriptions[loop.index0] | tojson }}
{% endfor %}
the<|mark|> rest"""
ONE_FOR_ALL = """\
{{ state | tojson }}
{% for q in questions %}
{{ q.instructions }} {{ q.options | join(",") }} {{ q.labels | join }}:<|mark|> and
{% endfor %}"""
ESCAPING = ONE_EACH.replace("state | tojson", "state | tojson | replace('<|', '<:')")


def write_labelled(folder, template, settings=SETTINGS, **options):
    write_with("AutoModelForCausalLM", folder, "llama", **options)
    write_json(folder / "decision.json", settings)
    if template:
        (folder / "decision_template.jinja").write_text(template)
    return folder


def write_jev(folder, template=ONE_FOR_ALL, case="qwen3.5"):
    from transformers import DecisionConfig, JevConfig, JevForDecision

    config = JevConfig(text_config=config_of(case), hidden_size=48, softcap=3.0)
    model = randomised(JevForDecision, config)
    model.decision_config = DecisionConfig(chat_template=template, **SETTINGS)
    model.save_pretrained(folder)
    write_byte_level_tokenizer(folder)
    return folder


def _head(path, rows, *names):
    random = np.random.default_rng(0)
    shapes = dict(zip(names, [(rows, 48), (rows,)], strict=True))
    save_file({n: random.normal(0, 0.2, s).astype("f") for n, s in shapes.items()}, path)


def write_judge(folder):
    """As JEV is published: a language model, a head and an adapter."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    write_with("AutoModelForCausalLM", folder, "qwen3.5")
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(
        folder / "adapter"
    )
    _head(folder / "head.safetensors", 24, "proj.weight", "proj.bias")
    ranges = {"noul": [0, 2], "score": [2, 8], "choice": [8, 24]}
    names = ["false", "true", *"012345", *string.ascii_uppercase[:16]]
    slots = {"verbalizers": names, "ranges": ranges, "num_slots": 24}
    write_json(folder / "judge_config.json", {"slots": slots, "softcap": 4.0})
    write_json(folder / "calibration.json", {"per_kind": {"noul": 1.3, "choice": 0.8, "score": 1}})
    return folder


def write_decider(folder, **settings):
    write_with("AutoModel", folder, "qwen3.5")
    _head(folder / "readout.safetensors", 5, "weight", "proj.bias")
    codes = {"codes": ["A", "B", "C", "D", "AA"], "temperature": 1.5}
    write_json(folder / "decision_config.json", codes | settings)
    return folder


MODELS = {
    "one each": partial(write_labelled, template=ONE_EACH),
    "one for all": partial(write_labelled, template=ONE_FOR_ALL),
    "no template": partial(write_labelled, template=None),
    "escaping": partial(
        write_labelled, template=ESCAPING, settings=SETTINGS | {"sanitize_control_tokens": False}
    ),
    "sentencepiece": partial(
        write_labelled,
        template=ONE_FOR_ALL,
        settings={"labels": dict.fromkeys(["noul", "choice", "score"], ("a", "the", "is", "in"))},
        tokenizer=write_sentencepiece_tokenizer,
    ),
    "jev": write_jev,
    "jev, one each": partial(write_jev, template=ONE_EACH, case="granite"),
    "judge": write_judge,
    "pplx": write_decider,
    "d3": partial(write_decider, prompt="d3"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: MODELS[name](tmp_path_factory.mktemp("decider")))


def ask(lm, state=STATES[0], questions=QUESTIONS, **fields):
    body = {"state": state, "questions": questions, **fields}
    return lm._calls.service.submit(Route.SYSTEMONE, body).result()


def odds_in(answers):
    each = (answers[name] for name in sorted(answers))
    return [p for a in each for _, p in sorted(a.get("probabilities", {0: a.get("noul")}).items())]


@pytest.mark.parametrize("name", MODELS)
def test_it_answers_as_the_pipeline_does(name, folder_of):
    from transformers import pipeline

    decide = pipeline("decision", model=str(folder_of(name)), dtype="float32", device="cpu")
    with load(folder_of(name)) as lm:
        # Our own way with sentinels is to keep them, as text.
        last = STATES[-1].replace("<|mark|>", "").replace("<|split|>", "")
        for state in [*STATES[:-1], last] if name == "escaping" else STATES:
            expected = decide({"state": state, "questions": QUESTIONS})
            found = ask(lm, state, orderings=1)["answers"]
            assert_near(odds_in(found), odds_in(expected))
            assert found["team"]["choice"] == expected["team"]["choice"]
            assert_near(found["urgency"]["score"], expected["urgency"]["score"])
    assert np.std(odds_in(found)) > 0.03


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["one each", "judge", "pplx"])
def test_no_order_of_questions_or_options_moves_a_bit(name, dtype, folder_of):
    team = QUESTIONS["team"] | {"criteria": dict(reversed(QUESTIONS["team"]["criteria"].items()))}
    with load(folder_of(name), dtype=dtype) as lm:
        together = ask(lm)["answers"]
    with load(folder_of(name), dtype=dtype, threads=2) as lm:
        each = reversed((QUESTIONS | {"team": team}).items())
        alone = {key: ask(lm, questions={key: q})["answers"][key] for key, q in each}
    assert odds_in(alone) == odds_in(together)
    assert together["team"]["spread"] > 0


def test_the_state_is_computed_once(folder_of):
    with load(folder_of("one each")) as lm:
        usage = ask(lm, "the keeper " * 100, orderings=1)["usage"]
        computed = lm._calls.service.stats()["tokens_computed"]
    assert 200 < usage["input_tokens"] == computed < 600


def test_decisions_and_classify_use_the_same_prompt(folder_of):
    criteria = {"sea": None, "billing": None}
    asked = {"0": {"type": "choice", "instructions": "Which?", "criteria": criteria}}
    choice = {
        "type": "choice",
        "instructions": "Which?",
        "choices": [{"value": v} for v in criteria],
    }
    with load(folder_of("judge")) as lm:
        expected = ask(lm, questions=asked)["answers"]["0"]["probabilities"]
        (answer,) = lm.decide(STATES[0], [choice]).answers
        assert {each.value: each.probability for each in answer.probabilities} == expected
        assert (
            lm.classify(STATES[0], list(criteria), question="Which?")[0].probabilities == expected
        )
        choice["examples"] = [{"input": "a", "value": "sea"}]
        assert refusal(lm.decide, "a", [choice]).param == "questions[0].examples"


def test_only_decisions_run_with_the_adapter(folder_of, tmp_path):
    folder = folder_of("judge")
    extras = shutil.ignore_patterns("adapter", "head.*", "judge*")
    with load(folder) as lm, load(shutil.copytree(folder, tmp_path / "m", ignore=extras)) as plain:
        assert lm.logprobs("the sea").tobytes() == plain.logprobs("the sea").tobytes()


def test_a_template_that_fails_to_escape_markers_gets_no_turn_from_the_state(folder_of, tmp_path):
    lax = write_labelled(tmp_path, ONE_EACH, SETTINGS | {"sanitize_control_tokens": False})
    with load(lax) as lm, load(folder_of("one each")) as strict:
        safe = ask(strict, STATES[-1])["answers"]
        assert ask(lm, STATES[-1])["answers"] == safe
        assert ask(lm, STATES[-1], parse_special=True)["answers"] != safe


def test_the_fingerprint_covers_the_form_and_the_head(folder_of, tmp_path):
    def fingerprint():
        with load(folder) as lm:
            return ask(lm)["system_fingerprint"]

    folder = shutil.copytree(folder_of("pplx"), tmp_path / "m")
    seen = [fingerprint()]
    _head(folder / "readout.safetensors", 6, "weight", "proj.bias")
    seen.append(fingerprint())
    write_json(folder / "decision_config.json", {"codes": list("ABCD"), "temperature": 2})
    assert len({*seen, fingerprint()}) == 3


def test_refused_requests_name_their_field(folder_of):
    many = {"q": {"type": "choice", "criteria": dict.fromkeys("abcdef")}}
    with load(folder_of("pplx"), max_entries=50_000) as lm:
        assert refusal(ask, lm, questions=many).param == "questions.q"
        assert refusal(ask, lm, "a " * 600).code == "context_length_exceeded"
        assert refusal(ask, lm, [{"type": "image", "image": "x"}]).param == "state"
        lots = {str(number): QUESTIONS["team"] for number in range(400)}
        assert refusal(ask, lm, questions=lots).code == "too_many_entries"
        assert "/v1/decisions" in refusal(lm.complete, "a").message


def test_torch_runs_a_head_too(folder_of):
    with load(folder_of("jev")) as cpu, load(folder_of("jev"), backend="torch", device="cpu") as lm:
        assert_near(odds_in(ask(lm)["answers"]), odds_in(ask(cpu)["answers"]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("joint_head_config.json", "{}", "Clef's joint head"),
        ("head.pt", "", "a pickled head"),
        ("head.safetensors", "", "a head with no judge_config.json"),
        ("helper/shim.py", "", "OpenJev's decision prompt"),
        ("decision_template.jinja", "{{ state }}<|mark|>a<|mark|>", "a head that logitd lacks"),
        ("decision_template.jinja", "{% if %}", "cannot be read"),
        ("decision_template.jinja", "", "is empty"),
        ("decision.json", '{"temperature": {"noul": 0}}', "temperature must be above 0"),
        ("decision.json", '{"labels": ["A"]}', "labels must be"),
        ("decision.json", '{"adapter": "../other"}', "inside the model's"),
        ("decision.json", '{"adapter": "lora"}', "lacks lora/adapter_model.safetensors"),
        ("decision_config.json", '{"attention_mode": "noncausal_full_attention"}', "be causal"),
        ("decision_config.json", '{"codes": ["A"], "temperature": 1}', "lacks readout"),
        ("judge_config.json", '{"slots": {}}', "slots must be"),
    ],
)
def test_what_is_not_applied_is_refused(name, content, cause, tmp_path):
    (write_llama(tmp_path) / "helper").mkdir()
    (tmp_path / name).write_text(content)
    with pytest.raises(logitd.LoadError, match=cause):
        logitd.load(tmp_path)


def on_the_hub(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", ["judge", "pplx"])
def test_from_the_hub_it_gets_its_head_and_its_adapter(name, files, folder_of):  # noqa: F811
    files |= on_the_hub(folder_of(name))
    with load("some/repo") as fetched, load(folder_of(name)) as local:
        assert ask(fetched)["answers"] == ask(local)["answers"]


@pytest.mark.parametrize("name", sorted(_UNAPPLIED))
def test_from_the_hub_another_head_is_refused_too(name, files, tiny_model):  # noqa: F811
    files |= on_the_hub(tiny_model) | {name: b"{}"}
    with pytest.raises(logitd.LoadError, match=_UNAPPLIED[name]):
        load("some/repo")


def test_a_head_of_another_width_is_refused(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("pplx"), tmp_path / "m")
    save_file({"weight": np.ones((5, 47), "f")}, folder / "readout.safetensors")
    with pytest.raises(logitd.LoadError, match=r"the shape \(5, 47\)"):
        load(folder)
    edit_config(folder, decision_format="vllm-sr-decision")
    with pytest.raises(logitd.LoadError, match="vllm-sr-decision"):
        load(folder)


IN_GGUF = (
    "<|im_start|>{{ state }} {{ instructions }}{% for o in options %} {{ o.label }}:{{ o.key }}"
    "{% endfor %}{% for q in questions %} {{ q.id }}{% endfor %} {{ id }}<|im_end|>"
)


@pytest.mark.parametrize(
    ("kind", "listed", "true"),
    [("openjev", " :true :false", 0), ("pplx-decider", " A:false B:true", 1)],
)
def test_a_gguf_file_is_asked_in_its_template(kind, listed, true, tiny_model, tmp_path):
    keys = {"llama.decision.type": kind, "llama.decision.temperature.noul.2": 0.5}
    keys["llama.decision.temperature.noul"] = 3.0
    keys["tokenizer.chat_template.systemone"] = IN_GGUF.replace("o.label", "o.label" * true or "''")
    questions = {name: QUESTIONS[name] for name in ("spam", "calm")}
    with load(convert(tiny_model, tmp_path / "m.gguf", keys)) as lm:
        found = ask(lm, "Hi.", questions)["answers"]["spam"]["noul"]
        row = lm.logprobs(f"<|im_start|>Hi. Is it spam?{listed} spam calm spam<|im_end|>")[-1]
        odds = np.exp(row[[lm.tokenize(label)[0] for label in "AB"]].astype(float) / 0.5)
    assert_near(found, odds[true] / odds.sum(), 1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"type": "kev"}, "decision.type='kev'"),
        ({"type": "openjev"}, "lacks the key tokenizer.chat_template.systemone"),
        ({"type": "openjev", "score_bias.3.1": 0.5}, "score_bias"),
    ],
)
def test_a_gguf_file_with_another_head_is_refused(keys, cause, tiny_model, tmp_path):
    path = convert(
        tiny_model, tmp_path / "m.gguf", {f"llama.decision.{k}": v for k, v in keys.items()}
    )
    with pytest.raises(logitd.LoadError, match=cause):
        load(path)
