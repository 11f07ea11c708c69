"""`--model logitd`, and the harness's own HTTP client, against the harness's `--model hf`."""

import functools
import json
import logging
import os
import random
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from tokenizers import Tokenizer

from logitd import LoadError, RequestError
from logitd._entrypoints.cli.lm_eval import lm_eval
from logitd._entrypoints.lm_eval.model import LogitdLM
from tests.gguf.test_hub import files  # noqa: F401
from tests.gguf.tiny import convert
from tests.harness.harness_tasks import TASKS, evaluate, write_tasks
from tests.lora.support import save_with_peft
from tests.support.reference import SMOLLM2
from tests.support.server import running_server
from tests.support.tiny import CORPUS, write_byte_level_tokenizer, write_llama
from tests.text.variants import update

SMALL = {"threads": 1, "cache_memory": "32MB"}
WITHOUT_TORCH = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from logitd._entrypoints.cli.main import main
main()
"""


@pytest.fixture(autouse=True)
def _no_errands(monkeypatch):
    """Each run would list the installed packages, and report its data set to a counter online."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def bos_model(tmp_path_factory):
    """Its tokenizer adds BOS, and its generation config changes greedy text."""
    tokenizer = functools.partial(write_byte_level_tokenizer, adds_bos=True)
    folder = write_llama(tmp_path_factory.mktemp("bos"), write_tokenizer=tokenizer)
    settings = {"eos_token_id": 2, "repetition_penalty": 1.8}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def ours(model, **arguments):
    return LogitdLM(str(model), **SMALL | arguments)


def theirs(model, **arguments):
    return HFLM(str(model), device="cpu", dtype="float32", **arguments)


def requests(*arguments):
    return [Instance("generate_until", {}, each, number) for number, each in enumerate(arguments)]


def assert_same_responses(found, expected):
    for task, responses in expected.items():
        if task == "generative":
            assert any(text for [[text]] in responses)
            assert found[task] == responses
        else:
            # A greedy flag that differs is off by one.
            np.testing.assert_allclose(
                np.array(found[task], float), np.array(responses, float), atol=1e-3, rtol=1e-6
            )


@pytest.mark.slow
def test_the_command_gives_the_samples_of_hf_without_torch(tasks, tiny_model, tmp_path):
    arguments = f"pretrained={tiny_model},max_length=100,threads=1,cache_memory=32MB"
    flags = ["--model", "logitd", "--model_args", arguments, "--tasks"]
    flags += [str(tasks / f"{name}.yaml") for name in TASKS]
    flags += ["--log_samples", "--output_path", str(tmp_path), "--batch_size", "auto"]
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, "lm-eval", *flags],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert run.returncode == 0, run.stderr
    assert "acc_norm" in run.stdout

    expected = evaluate(tasks, theirs(tiny_model, max_length=100), None)
    found = {}
    for name in TASKS:
        [samples] = tmp_path.glob(f"*/samples_{name}_*.jsonl")
        found[name] = [json.loads(line)["resps"] for line in samples.read_text().split("\n")[:-1]]
    # The harness logs every value as text.
    found["choice"] = [
        [[(float(p), flag == "True")] for [[p, flag]] in doc] for doc in found["choice"]
    ]
    assert_same_responses(found, expected)


def test_the_command_runs_the_harness_and_words_its_failures(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("tasks: [")
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(LoadError, match=r"(?s)The harness stopped.*run\.yaml"):
        lm_eval(SimpleNamespace(args=["--config", str(tmp_path / "run.yaml")]))


@pytest.mark.slow
def test_a_failure_inside_the_harness_is_a_message(tmp_path):
    (tmp_path / "run.yaml").write_text("tasks: [")
    command = [sys.executable, "-m", "logitd", "lm-eval", "--config", str(tmp_path / "run.yaml")]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 2
    assert "run.yaml" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ({"think_end_token": "a"}, {}),
        ({"add_bos_token": False, "max_length": 32}, {}),
        ({}, {"apply_chat_template": True, "system_instruction": "Be brief."}),
        ({}, {"gen_kwargs": {"num_beams": 2, "repetition_penalty": 1.0, "until": []}}),
    ],
    ids=["bos", "truncated", "chat", "beam"],
)
def test_samples_are_those_of_hf(tasks, bos_model, arguments, settings):
    found = evaluate(tasks, ours(bos_model, **arguments), None, **settings)
    assert_same_responses(found, evaluate(tasks, theirs(bos_model, **arguments), None, **settings))


def test_peft_gives_the_samples_of_hf_which_ignores_the_adapters_template(
    tasks, tiny_model, tmp_path
):
    save_with_peft(tmp_path, tiny_model)
    update(tmp_path / "adapter_config.json", base_model_name_or_path="/moved/away")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    run = functools.partial(evaluate, tasks, model_args=None, apply_chat_template=True)
    found = run(ours(tiny_model, peft=str(tmp_path)))
    assert_same_responses(found, run(theirs(tiny_model, peft=str(tmp_path))))
    assert found["choice"] != run(ours(tiny_model))["choice"]


def test_gguf_file_gives_the_samples_of_hf(tasks, tiny_model, tmp_path):
    convert(tiny_model, tmp_path / "tiny.gguf")
    (tmp_path / "other.gguf").touch()
    found = evaluate(tasks, ours(tmp_path, gguf_file="tiny.gguf"), None)
    reference = theirs(tmp_path, gguf_file="tiny.gguf", tokenizer=str(tiny_model))
    assert_same_responses(found, evaluate(tasks, reference, None))


def test_gguf_file_names_one_file_of_a_repository(files, tiny_model, tmp_path):  # noqa: F811
    files["sub/m-Q8_0.gguf"] = convert(tiny_model, tmp_path / "m.gguf").read_bytes()
    files["m-Q8_0.gguf"] = files["m-Q4_K_M.gguf"] = b"Not a model."
    asked = requests(("Is it", " the sea"))
    found = ours("some/repo", gguf_file="sub/m-Q8_0.gguf", revision="main").loglikelihood(asked)
    assert found == ours(tmp_path / "m.gguf").loglikelihood(asked)


def test_an_empty_choice_is_certain_as_in_hf(tiny_model):
    asked = requests(("Is it", ""), ("Is it", " the"), ("Is it ", ""))
    expected = theirs(tiny_model).loglikelihood(asked)
    assert expected[0] == (0, True)
    np.testing.assert_allclose(ours(tiny_model).loglikelihood(asked), expected, atol=1e-3)
    # `hf` fails an assertion unless another choice of that question has one token.
    assert ours(tiny_model).loglikelihood(asked[:1]) == expected[:1]


def test_a_generation_config_is_obeyed_or_refused(tiny_model, tmp_path):
    asked = requests(("The keeper", {"max_gen_toks": 8, "until": []}))
    lm = ours(tiny_model)
    [plain] = lm.generate_until(asked)
    config = shutil.copytree(tiny_model, tmp_path / "model") / "generation_config.json"
    config.write_text(json.dumps({"eos_token_id": 2, "suppress_tokens": lm.tok_encode(plain)}))
    found = ours(config.parent).generate_until(asked)
    assert found == theirs(config.parent).generate_until(asked) != [plain]

    config.write_text(json.dumps({"eos_token_id": 2, "no_repeat_ngram_size": 2}))
    with pytest.raises(RequestError, match="no_repeat_ngram_size=0"):
        ours(config.parent).generate_until(asked)
    asked[0].args[1]["no_repeat_ngram_size"] = 0
    assert ours(config.parent).generate_until(asked) == [plain]


@pytest.mark.slow
def test_the_http_client_and_the_model_class_agree_with_hf_on_a_real_model():
    asked = requests(
        ("The capital of France is", " Paris"),
        ("The capital of France is", " Rome, in Italy"),
        ("One, two, three, ", "four,"),
        ("", "Hello there"),
        ("Tokyo is written", " 東京 🙂"),
    )
    expected = np.array(theirs(SMOLLM2).loglikelihood(asked))
    assert set(expected[:, 1]) == {False, True}
    np.testing.assert_allclose(ours(SMOLLM2).loglikelihood(asked), expected, atol=1e-3)
    with running_server(SMOLLM2) as url:
        for batch_size in (1, 3):
            client = LocalCompletionsAPI(
                base_url=f"{url}/v1/completions", model=SMOLLM2, batch_size=batch_size
            )
            # The client starts an empty context from end-of-sequence, and `hf` from BOS.
            client.custom_prefix_token_id = client.tokenizer.bos_token_id
            np.testing.assert_allclose(client.loglikelihood(asked), expected, atol=1e-3)


def test_the_http_client_gives_the_samples_of_hf(tasks, tiny_model):
    with running_server(tiny_model) as url:
        arguments = {"base_url": f"{url}/v1/completions", "model": str(tiny_model)}
        found = evaluate(tasks, "local-completions", arguments | {"num_concurrent": 4}, ["choice"])
    assert_same_responses(found, evaluate(tasks, theirs(tiny_model), None, ["choice"]))


@pytest.mark.parametrize("add_bos_token", [None, False, True])
def test_tokens_are_those_of_the_file_where_hf_departs_from_it(tmp_path, add_bos_token):
    write_llama(tmp_path)
    update(
        tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_prefix_space=True
    )
    lm = ours(tmp_path, add_bos_token=add_bos_token)
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("the sea").ids
    assert lm.tok_encode("the sea") == [0] * bool(add_bos_token) + ids
    assert lm.tokenizer.encode("the sea") != ids


def test_a_shuffled_task_computes_each_shared_token_once(tiny_model):
    pairs = [(f"{CORPUS[:200]} Q{q}: is it", f" answer {a}") for q in range(60) for a in range(5)]
    random.Random(0).shuffle(pairs)
    lm = ours(tiny_model)
    lm.loglikelihood(requests(*pairs))
    paths = [lm.tok_encode(context + continuation) for context, continuation in pairs]
    prefixes = {tuple(path[:end]) for path in paths for end in range(1, len(path))}
    assert lm._service.stats()["tokens_computed"] == len(prefixes)


def test_repeated_sampling_requests_differ_and_can_be_reproduced(tiny_model):
    asked = requests(("The keeper", {"temperature": 1.0, "max_gen_toks": 8, "until": []})) * 3

    def draws(harness_seed, **arguments):
        random.seed(harness_seed)
        state = random.getstate()
        lm = ours(tiny_model, **arguments)
        texts = lm.generate_until(asked) + lm.generate_until(asked)
        assert random.getstate() == state
        return texts

    assert draws(0) == draws(0)
    assert draws(0, seed=1) == draws(1, seed=1)
    assert len({*draws(0), *draws(1), *draws(0, seed=1), *draws(0, seed=2)}) == 24


def test_truncation_is_reported(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("logitd"), "propagate", True)
    lm = ours(tiny_model, max_length=16)
    lm.loglikelihood(requests(("Is it", " so")))
    assert "do not fit" not in caplog.text
    lm.loglikelihood(requests(("Is it", " so"), (CORPUS, " so")))
    lm.generate_until(requests((CORPUS, {"max_gen_toks": 4})))
    assert "1 of 2 requests do not fit in 16 tokens" in caplog.text
    assert "1 of 1 requests do not fit in 16 tokens" in caplog.text


@pytest.mark.parametrize(
    ("method", "short", "long"),
    [
        ("loglikelihood", ("Is it", " so"), (CORPUS * 3, " so")),
        ("loglikelihood_rolling", ("Is it so",), (CORPUS * 3,)),
        ("generate_until", ("Is it", {"max_gen_toks": 4}), (CORPUS * 3, {"max_gen_toks": 4})),
    ],
)
def test_a_small_cache_stops_the_run_and_never_changes_a_score(tiny_model, method, short, long):
    def run(arguments, **options):
        return getattr(ours(tiny_model, **options), method)(requests(arguments))

    small = {"cache_memory": "200KB"}
    assert run(short, **small) == run(short)
    with pytest.raises(LoadError, match="--cache-memory") as caught:
        run(long, **small)
    held = int(re.search(r"max_length=(\d+)", str(caught.value))[1])
    expected = run(long, max_length=held)
    assert run(long, max_length=held, **small) == run(long, max_context=held, **small) == expected


def test_a_continuation_that_joins_the_last_token_is_still_scored(tiny_model):
    lm, reference = ours(tiny_model), theirs(tiny_model)
    context, continuation = lm.tok_encode("Is th"), lm.tok_encode("e")
    assert len(lm.tok_encode("Is the")) <= len(context)
    expected = reference._loglikelihood_tokens([(None, context, continuation)])
    np.testing.assert_allclose(lm.loglikelihood(requests(("Is th", "e"))), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"threads": "many"}, "threads"),
        ({"gguf_file": "none.gguf"}, "none.gguf"),
        ({"peft": "someone/adapter", "revision": 1000}, "revision 1000"),
        ({"max_length": 513}, "from 1 to 512"),
    ],
)
def test_bad_model_arguments_are_named(tiny_model, arguments, message):
    with pytest.raises(LoadError, match=message):
        ours(tiny_model, **arguments)


@pytest.mark.parametrize("arguments", [{"typical_p": 0.5}, {"max_gen_toks": 512}])
def test_generation_arguments_that_cannot_be_obeyed_are_named(tiny_model, arguments):
    with pytest.raises(RequestError, match=next(iter(arguments))):
        ours(tiny_model).generate_until(requests(("The keeper", arguments)))
