import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import logitd
from logitd._interface.service import Route
from tests.serving.helpers import HELLO, ask, load, refusal
from tests.support.server import wait_for


def test_a_dump_is_the_http_reply(lm, service):
    sampled = {"seed": 1, "max_tokens": 3}
    for method, route, body in [
        (lm.complete, Route.COMPLETIONS, {"prompt": "a", "logprobs": 1, "echo": True, **sampled}),
        (lm.chat, Route.CHAT, {"messages": HELLO, "top_logprobs": 1, **sampled}),
        (lm.loglikelihood, Route.LOGLIKELIHOOD, {"prompt": "a", "continuations": ["b"]}),
    ]:
        ask(service, route, **body)
        typed, plain = method(**body), ask(service, route, **body)
        assert not typed.model_extra
        assert not typed.choices[0].model_extra
        assert typed.model_dump() == plain | {"id": typed.id, "created": typed.created}


def test_python_values_are_taken_as_json_would_carry_them(lm):
    plain = lm.complete(prompt=[[5, 6]], seed=1, stop=["x"], logit_bias={"7": 1})
    other = lm.complete(
        prompt=np.array([[5, 6]]), seed=np.int64(1), stop=("x",), logit_bias={np.int32(7): 1}
    )
    assert other.choices == plain.choices
    for bad in ({"temperature": float("nan")}, {"stop": {"a set"}}, {"prompt": "\ud800"}):
        assert refusal(lm.complete, **{"prompt": "a"} | bad).status == 400
    error = refusal(lm.complete, "a", samplr=print)
    assert (error.param, "`sampler`" in error.message) == ("samplr", True)


def test_threads_and_a_running_event_loop_get_the_replies_of_one_thread(lm):
    def sample(seed):
        return lm.complete(prompt="The sea", seed=seed).choices

    async def as_in_a_notebook():
        return sample(0)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(sample, range(32)))
    assert together == list(map(sample, range(32)))
    assert asyncio.run(as_in_a_notebook()) == together[0]


def test_an_interrupt_stops_the_work_and_leaves_the_model_usable(lm, service):
    def interrupt():
        wait_for(lambda: service.stats()["tokens_computed"] > before + 1000)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = service.stats()["tokens_computed"]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            lm.complete(prompt="a", n=2000, max_tokens=500, ignore_eos=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_for(lambda: not service.stats()["active"])
    assert service.stats()["tokens_computed"] < before + 500_000
    assert lm.complete(prompt="a").choices


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"thread": 1}, "Did you mean threads"),
        ({"threads": 0}, "at least 1"),
        ({"threads": "many"}, "threads cannot be"),
        ({"cache_memory": "lots"}, "not a size"),
        ({"content_filter": "no-such-file.txt"}, "no-such-file.txt"),
    ],
)
def test_a_bad_option_is_named(tiny_model, options, words):
    with pytest.raises(logitd.LoadError, match=words):
        load(tiny_model, **options)


def test_a_model_that_is_dropped_frees_its_engine(tiny_model):
    before = threading.active_count()
    lm = load(tiny_model)
    lm.complete(prompt="a")
    del lm
    wait_for(lambda: threading.active_count() <= before, timeout=10)


def test_imports_wait_until_they_are_needed_and_an_open_model_lets_python_exit(tiny_model):
    script = """
import sys, logitd
assert not {"numpy", "pydantic"} & sys.modules.keys()
assert all(getattr(logitd, name) for name in logitd.__all__)
lm = logitd.load(sys.argv[1], threads=1, cache_memory="16MB", backend="cpu")
lm.complete(prompt="a")
heavy = {"torch", "transformers", "wasmtime", "llguidance", "jinja2", "httpx"} & sys.modules.keys()
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", script, tiny_model], check=True, timeout=120)


FORKS = """
import os, pickle, sys, logitd
options = {"threads": 2, "cache_memory": "4MB"}
body = {"prompt": "The sea", "seed": 1}
lm = logitd.load(sys.argv[1], **options)
lm.score(["The tokenizer starts", "threads of its own"])
expected = lm.complete(**body).choices
if os.fork():
    assert os.wait()[1] == 0
    assert lm.complete(**body).choices == expected
    sys.exit()
for call in (lambda: lm.complete(**body), lambda: lm.perplexity("a"), lambda: pickle.dumps(lm)):
    try:
        call()
    except (logitd.LoadError, TypeError) as error:
        print(error)
own = logitd.load(sys.argv[1], **options)
assert own.complete(**body).choices == expected
assert len(own.score(["a", "b"])) == 2
"""


def test_a_forked_child_is_told_to_load_its_own_model_and_can(tiny_model):
    command = [sys.executable, "-c", FORKS, tiny_model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Call logitd.load in the worker process") == 3
