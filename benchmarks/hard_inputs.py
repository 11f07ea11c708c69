"""Requests that are within the limits, or just past them, and costly out of all proportion.

Each function plays its clients against a server, and returns what became of each request.
"""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.samplers import sampler
from tests.support.tiny import CORPUS

PATIENCE = 600
MB = 10**6
WORDS = [word for word in CORPUS.split() if word.isalpha()]
ENDLESS = {"ignore_eos": True, "max_tokens": 400}
LEFT = "left"


class Outcome(NamedTuple):
    status: int | str
    seconds: float = 0.0
    message: str = ""

    @property
    def is_clear(self):
        """A reply, a client's own departure, or a refusal that says what to change."""
        return self.status in (200, LEFT) or any(
            words in self.message for words in ("(--", "limit", "context holds")
        )


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def connect(url):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE))


def outcome(connection, started):
    """Reads the reply and drops it."""
    response = connection.getresponse()
    first = response.read(MB)
    while response.read(MB):
        pass
    message = "" if response.status == 200 else json.loads(first)["error"]["message"]
    return Outcome(response.status, time.perf_counter() - started, message)


def post(url, body, path="/v1"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    started = time.perf_counter()
    try:
        with connect(url) as connection:
            connection.request("POST", path, data)
            return outcome(connection, started)
    except (OSError, http.client.HTTPException) as error:
        return Outcome(type(error).__name__)


def at_once(url, count, body, path="/v1"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: post(url, data, path), range(count)))


def unread(stack, url, bodies, path="/v1"):
    """Sends each on a connection that stays open until the stack closes."""
    for body in bodies:
        stack.enter_context(connect(url)).request("POST", path, json.dumps(body).encode())
    return [Outcome(LEFT)] * len(bodies)


def left_after(seconds, url, bodies, path="/v1"):
    with ExitStack() as stack:
        outcomes = unread(stack, url, bodies, path)
        time.sleep(seconds)
    return outcomes


def aggregated_millions(url):
    body = {"n": 10**6, "aggregate": True, "max_tokens": 1}
    prompts = [f"Question {number}:" for number in range(1000)]
    return [post(url, body | {"prompt": prompts, "top_k": 5})]


def a_stream_that_is_never_read(url):
    body = ENDLESS | {"prompt": "The sea", "n": 20_000, "temperature": 0, "stream": True}
    return left_after(5, url, [body])


def samplers_of_200_mb(url):
    take = """
    (if (i32.lt_u (memory.size) (i32.const 3000)) (then
      (memory.fill (i32.shl (memory.grow (i32.const 3000)) (i32.const 16))
                   (i32.const 1) (i32.const 196608000))))"""
    prompts = [f"Question {number}:" for number in range(32)]
    return [post(url, {"prompt": prompts, "max_tokens": 8, "sampler_wasm": sampler(take)})]


def wide_beams(url):
    return at_once(url, 50, {"prompt": "The sea", "num_beams": 64, "max_tokens": 8})


def bodies_of_60_mb(url):
    def padded(item):
        return b'{"prompt": "a", "metadata": [%b0]}' % (item * (60 * MB // len(item)))

    return at_once(url, 8, padded(b"41234,")) + at_once(url, 16, padded(b'"%b",' % (b"a" * 90)))


def tokenising_7_mb(url):
    return at_once(url, 4, {"prompt": words(random.Random(0), 1_500_000)[: 7 * MB]}, "/tokenize")


def stalled_uploads(url):
    def stall(_):
        with connect(url) as connection:
            connection.putrequest("POST", "/v1")
            connection.putheader("Content-Length", 60 * MB)
            connection.endheaders()
            with suppress(OSError):
                for _ in range(50):
                    connection.send(b" " * MB)
            return outcome(connection, time.perf_counter())

    with ThreadPoolExecutor(48) as pool:
        return list(pool.map(stall, range(48)))


def _continuations():
    rng = random.Random(0)
    prompt = "".join(rng.choices("的一是不了人我在有他这中大来上国个到说们", k=2500))
    return {"prompt": prompt, "continuations": [f"第{number}号" for number in range(3000)]}


def many_continuations(url):
    return [post(url, _continuations(), "/v1/loglikelihood")]


def many_continuations_abandoned(url):
    return left_after(1, url, [_continuations()] * 16, "/v1/loglikelihood")


def an_ambiguous_grammar(url):
    body = ENDLESS | {"prompt": "a", "grammar": 's ::= s s | "a"\nroot ::= s', "seed": 1}
    return [post(url, body | {"n": n}) for n in (1, 96)]


def a_long_prompt_behind_a_wide_request(url):
    with ExitStack() as stack:
        unread(stack, url, [ENDLESS | {"prompt": "The sea", "n": 300}])
        time.sleep(2)
        return [post(url, {"prompt": words(random.Random(0), 1500), "max_tokens": 4})]


def long_streams(url):
    body = ENDLESS | {"max_tokens": 4000, "stream": True}
    return left_after(5, url, [body | {"prompt": f"{n}:"} for n in range(300)])


def too_many_continuations(url):
    text = words(random.Random(0), 400)[:1000]
    body = {"prompt": "a", "continuations": [f"{number} {text}" for number in range(60_000)]}
    return [post(url, body, "/v1/loglikelihood")]


def a_schema_of_15000_properties(url):
    properties = {f"field_{number}": {"type": "integer"} for number in range(15_000)}
    return [post(url, {"prompt": "a", "max_tokens": 1, "json_schema": {"properties": properties}})]


def one_new_module(url):
    functions = " ".join(f"(func (result i32) (i32.const {number}))" for number in range(5000))
    return at_once(url, 16, {"prompt": "a", "sampler_wasm": sampler(declarations=functions)})


def a_million_particles_on_open_text(url):
    body = {"prompt": "The sea", "particles": 10**6, "max_tokens": 50}
    return left_after(20, url, [body, body | {"regex": "[a-z ]+"}])


def enumerations_without_end(url):
    body = {"enumerate": True, "n": 100, "max_nodes": 65_536, "max_tokens": 50}
    return left_after(20, url, [body | {"prompt": f"{number}:"} for number in range(8)])


def the_widest_decisions(url):
    choices = [{"value": f"option {number}"} for number in range(255)]
    questions = [{"type": "choice", "instructions": f"{n}?", "choices": choices} for n in range(32)]
    return left_after(10, url, [{"input": "The sea", "questions": questions}] * 8, "/v1/decisions")


CASES = [
    aggregated_millions,
    a_stream_that_is_never_read,
    samplers_of_200_mb,
    wide_beams,
    bodies_of_60_mb,
    tokenising_7_mb,
    stalled_uploads,
    many_continuations,
    many_continuations_abandoned,
    an_ambiguous_grammar,
    a_long_prompt_behind_a_wide_request,
    long_streams,
    too_many_continuations,
    a_schema_of_15000_properties,
    one_new_module,
    a_million_particles_on_open_text,
    enumerations_without_end,
    the_widest_decisions,
]
QUICK = {
    a_long_prompt_behind_a_wide_request: 10,
    too_many_continuations: 2,
    a_schema_of_15000_properties: 2,
}
"""Seconds within which these must end, when they run alone."""
