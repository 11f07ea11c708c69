import json
import subprocess

import httpx
import pytest

from tests.support.server import LLM_SERVER, server_process, wait_for
from tests.support.wire import ENDLESS, HELLO, error_of, open_request

SAMPLING = {"max_tokens": 9, "temperature": 0.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
FLAGS = [word for name in SAMPLING for word in (f"--{name}".replace("_", "-"), SAMPLING[name])]


@pytest.fixture(scope="module")
def apple(long_model):
    flags = ["--server-model-name", "named", "--concurrent-requests", 1, "--max-queue-depth", 1]
    flags += ["--variant", "coreai-sequential", "--clear-coreai-cache", "--no-thinking", *FLAGS]
    flags += ["--chunk-size", 128, "--chunk-threshold", 1024]
    with server_process(long_model, *flags, command=LLM_SERVER) as server:
        yield server


def test_flags_are_chats_defaults(apple, client):
    for own in {}, {"temperature": 1.5, "max_tokens": 4}:
        body = {"messages": HELLO, "seed": 4, "n": 4} | own
        reply = httpx.post(f"{apple.url}/v1", json=body).json()
        assert reply["model"] == "named"
        assert reply["choices"] == client.post("/v1", json=SAMPLING | body).json()["choices"]


def test_every_completion_is_scored(apple, client):
    body = {"prompt": [5, 6, 7], "max_tokens": 50, "echo": False}
    choices = httpx.post(f"{apple.url}/v1/completions", json=body).json()["choices"]
    body |= {"max_tokens": 1, "echo": True, "temperature": 0, "logprobs": 1}
    (ours,) = client.post("/v1/completions", json=body).json()["choices"]
    assert choices == [ours | {"finish_reason": "stop"}]
    assert len(choices[0]["logprobs"]["token_logprobs"]) == 4


def test_idle_flags_get_a_note(apple):
    notes = [line for line in apple.log.splitlines() if "does nothing" in line]
    assert [note.split()[1] for note in notes] == [
        "--variant",
        "--chunk-size",
        "--chunk-threshold",
        "--clear-coreai-cache",
    ]


def test_a_full_queue_is_a_429_until_there_is_room(apple):
    def load():
        ready = httpx.get(f"{apple.url}/ready", verify=False).json()
        return ready["active"], ready["queued"]

    body = ENDLESS | {"prompt": None, "messages": HELLO, "top_k": 0}
    with open_request(apple.url, body, "/v1"):
        wait_for(lambda: load() == (1, 0))
        with open_request(apple.url, body, "/v1"):
            wait_for(lambda: load() == (1, 1))
            response = httpx.post(f"{apple.url}/v1", json={"messages": HELLO})
    assert error_of(response, 429)["code"] == "queue_full"
    assert int(response.headers["retry-after"]) >= 1
    wait_for(lambda: load() == (0, 0))
    assert httpx.post(f"{apple.url}/v1", json={"messages": HELLO}).status_code == 200


def run(model, *flags):
    command = [*LLM_SERVER, "--model", model, "--threads", 1, "--cache-memory", "16MB", *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("pace", [[], ["--replay-concurrent", "--max-queue-depth", 0]])
def test_a_replay_overwrites_and_exits_0_despite_failed_lines(tiny_model, client, tmp_path, pace):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    chat = {"messages": HELLO, "seed": 7}
    lines = [{"request": chat}, None, {"completion": {"prompt": [5, 6, 7]}}]
    source.write_text("\n".join(map(json.dumps, lines)))
    output.write_text("old\n")
    flags = ["--replay", source, "--replay-output", output, "--concurrent-requests", 1]
    done = run(tiny_model, *flags, *pace)
    assert done.returncode == 0, done.stderr
    first, bad, scored = map(json.loads, output.read_text().splitlines())
    defaults = {"temperature": 0.7, "max_tokens": first["completion_tokens"]}
    expected = client.post("/v1", json=chat | defaults).json()["choices"][0]
    assert first["choices"][0]["message"] == expected["message"]
    assert bad["status"] == 400
    assert len(scored["choices"][0]["logprobs"]["tokens"]) == 4
    assert (scored["completion_tokens"], scored["choices"][0]["finish_reason"]) == (0, "stop")


@pytest.mark.parametrize(
    "flags",
    [
        ["--top-p", 7],
        ["--concurrent-requests", "many"],
        ["--default-reasoning-effort", "high", "--no-thinking"],
        ["--replay-output", "out.jsonl"],
    ],
)
def test_a_bad_flag_is_named(tiny_model, flags):
    done = run(tiny_model, "--port", 0, *flags)
    assert done.returncode == 2
    assert flags[0] in done.stderr
    assert "Traceback" not in done.stderr
