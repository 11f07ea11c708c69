"""Which adapter a request gets, and what each door says of it."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

import logitd
from logitd._interface.options import Options
from logitd._serving.local import LocalService
from tests.batch.conftest import cli  # noqa: F401
from tests.batch.support import write
from tests.gguf.test_hub import files  # noqa: F401
from tests.gguf.tiny import logprobs
from tests.lora.support import ECHO, OPTIONS, logprobs_in, write_adapter
from tests.support.server import running_server
from tests.support.tiny import write_byte_level_tokenizer
from tests.support.wire import HELLO


@pytest.fixture(scope="module")
def lm(tiny_model, adapters):
    with logitd.load(tiny_model, adapter=adapters, **OPTIONS) as lm:
        yield lm


def test_each_name_gets_what_its_model_gives_alone(lm, tiny_model, adapters):
    calls = {
        "complete": ECHO,
        "chat": {"messages": HELLO, "max_tokens": 5, "seed": 1, "logprobs": True},
        "loglikelihood": {"prompt": "The sea", "continuations": [" was calm"]},
    }
    seen = set()
    for name, path in (adapters | {lm.name: tiny_model}).items():
        with logitd.load(path, **OPTIONS) as alone:
            for call, body in calls.items():
                reply, expected = (
                    getattr(lm, call)(model=name, **body),
                    getattr(alone, call)(**body),
                )
                assert (reply.model, reply.warnings) == (name, None)
                assert reply.choices == expected.choices
                assert reply.system_fingerprint == expected.system_fingerprint
                seen |= {reply.system_fingerprint, repr(reply.choices)}
    assert len(seen) == 3 * (1 + len(calls))


def test_the_cache_is_shared_within_an_adapter_only(lm):
    replies = [
        lm.complete(model=name, prompt=[7] * 30) for name in ("wide", None, "values", "wide")
    ]
    reused = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert reused == [0, 0, 0, 30]


def test_among_adapters_an_unknown_name_is_refused(lm, tiny_model):
    with pytest.raises(logitd.RequestError, match=r"wide, values\.") as refused:
        lm.complete(model="Wide", **ECHO)
    assert (refused.value.status, refused.value.code) == (404, "model_not_found")
    with pytest.raises(logitd.RequestError, match="No model is named 'x'"):
        lm.loglikelihood(model="x", prompt="a", continuations=["b"])
    for name in None, lm.name:
        reply = lm.complete(model=name, **ECHO)
        assert (reply.model, logprobs_in(reply)) == (lm.name, logprobs(tiny_model))
    with logitd.load(tiny_model, **OPTIONS) as plain:
        assert plain.complete(model="Wide", **ECHO).warnings is None


def test_an_adapter_brings_its_chat_template(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)
    write_byte_level_tokenizer(tmp_path, chat_template="{{ messages[0].content }}")
    with logitd.load(tiny_model, adapter={"terse": tmp_path}, **OPTIONS) as lm:
        terse, base = (
            lm.chat(model=name, messages=HELLO, max_tokens=1) for name in ("terse", None)
        )
        bare = lm.complete(prompt=HELLO[0]["content"], max_tokens=1)
    assert bare.usage.prompt_tokens == terse.usage.prompt_tokens < base.usage.prompt_tokens


def test_the_identity_follows_names_and_content_but_not_places(tiny_model, adapters, tmp_path):
    def identity(**adapter):
        options = Options(model=str(tiny_model), adapter=adapter, threads=1, cache_memory=8 << 20)
        with LocalService(options) as service:
            return service.identity

    copy = shutil.copytree(adapters["wide"], tmp_path / "copy")
    scaled = write_adapter(tmp_path / "scaled", tiny_model, rank=20, lora_alpha=8)
    cases = [{}, {"a": copy}, {"b": copy}, {"a": scaled}, {"a": adapters["values"]}]
    assert len({identity(**case) for case in cases}) == len(cases)
    assert identity(a=copy) == identity(a=adapters["wide"])


def test_the_server_lists_and_streams_adapters(lm, tiny_model, adapters):
    flags = [f"--adapter={name}={path}" for name, path in adapters.items()]
    body = {"model": "wide", "prompt": "The sea", "max_tokens": 4, "seed": 1}
    with running_server(tiny_model, *flags) as url:
        cards = httpx.get(f"{url}/v1/models").json()["data"]
        assert httpx.get(f"{url}/v1/models/values").json() == cards[2]
        streamed = httpx.post(f"{url}/v1/completions", json=body | {"stream": True})
        with logitd.load(url) as remote:
            forwarded = remote.complete(**body)
    names = [(card["id"], card.get("parent")) for card in cards]
    assert names == [(lm.name, None), ("wide", lm.name), ("values", lm.name)]
    expected, first = lm.complete(**body), json.loads(streamed.text.split("\n")[0][6:])
    assert (first["model"], first["system_fingerprint"]) == ("wide", expected.system_fingerprint)
    assert cards[1]["system_fingerprint"] == expected.system_fingerprint
    assert forwarded.choices[0].text == expected.choices[0].text
    assert forwarded.system_fingerprint == expected.system_fingerprint


def test_perplexity_and_compare_take_an_adapter_as_a_model(tiny_model, adapters):
    text, wide = "The keeper counted the ships.", adapters["wide"]
    with logitd.load(wide, **OPTIONS) as lm, logitd.load(tiny_model, **OPTIONS) as base:
        expected = lm.perplexity(text).perplexity
        assert expected != base.perplexity(text).perplexity
    same, other = logitd.compare(wide, [wide, tiny_model], [text], **OPTIONS).candidates
    assert same.kl.max == 0 < other.kl.mean
    assert same.perplexity == pytest.approx(expected)
    assert same.bytes - other.bytes == (wide / "adapter_model.safetensors").stat().st_size


def test_replay_resumes_only_with_the_same_adapters(cli, lm, adapters):  # noqa: F811
    names = ["wide", None, "wide"]
    write("in.jsonl", [{"completion": ECHO | {"model": name}} for name in names])
    replay = ["replay", "in.jsonl", "-o", "out.jsonl", "--adapter"]
    assert cli(*replay, f"wide={adapters['wide']}").status == 0
    for name, line in zip(names, Path("out.jsonl").read_text().splitlines(), strict=True):
        result, expected = json.loads(line), lm.complete(model=name, **ECHO)
        assert result["system_fingerprint"] == expected.system_fingerprint
        assert result["choices"][0]["logprobs"]["token_logprobs"][1:] == logprobs_in(expected)
    assert cli(*replay, f"wide={adapters['wide']}", "--resume").status == 0
    assert "have changed" in cli(*replay, f"wide={adapters['values']}", "--resume").err


def test_the_flag_is_refused_where_it_is_wrong_or_idle(cli, adapters):  # noqa: F811
    flag, lines = f"--adapter=a={adapters['wide']}", write("in.jsonl", [{"text": "The sea"}])
    assert "takes PATH or NAME=PATH" in cli("replay", lines, "--adapter", "a=").err
    assert "each needs a name" in cli("replay", lines, flag, "--adapter", adapters["wide"]).err
    assert "the name 'a' twice" in cli("replay", lines, flag, flag).err
    assert "gives 2 adapters" in cli("perplexity", lines, flag, "--adapter=b=other").err


def test_an_adapter_comes_from_the_hub(files, tiny_model, adapters):  # noqa: F811
    files |= {path.name: path.read_bytes() for path in adapters["wide"].iterdir()}
    files["config.json"] = (tiny_model / "config.json").read_bytes()
    assert logprobs("some/repo") == logprobs(adapters["wide"])
