import asyncio

import openai
import pytest

from tests.support.wire import HELLO

# The client marks the completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = {"model": "any", "messages": HELLO, "max_tokens": 12, "seed": 2, "n": 2}
CHAT |= {"logprobs": True, "top_logprobs": 3}
COMPLETION = {"model": "any", "prompt": "The sea", "max_tokens": 12, "seed": 2, "logprobs": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def settings(server):
    # Strict validation makes the client check each reply against OpenAI's own types.
    return {
        "base_url": f"{server.url}/v1",
        "api_key": "unused",
        "_strict_response_validation": True,
    }


@pytest.fixture(scope="module")
def sync(settings):
    with openai.OpenAI(**settings) as sync:
        yield sync


@pytest.fixture(scope="module")
def lenient(settings):
    """OpenAI's type for a completion chunk does not allow its own null `finish_reason`."""
    return settings | {"_strict_response_validation": False}


def check_chat(client, reply, chunks):
    expected = client.post("/v1/chat/completions", json=CHAT).json()
    assert [choice.to_dict() for choice in reply.choices] == expected["choices"]
    assert chunks[-1].usage.total_tokens == reply.usage.total_tokens
    for choice in reply.choices:
        pieces = [
            piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index
        ]
        entries = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert entries == choice.logprobs.content != []
        assert pieces[-1].finish_reason == choice.finish_reason


def check_completion(client, reply, chunks):
    expected = client.post("/v1/completions", json=COMPLETION).json()
    assert [choice.to_dict() for choice in reply.choices] == expected["choices"]
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == reply.choices[0].text != ""
    assert chunks[-1].usage.completion_tokens == reply.usage.completion_tokens


def test_sync_chat(client, sync):
    create = sync.chat.completions.create
    check_chat(client, create(**CHAT), list(create(**CHAT, **STREAM)))


def test_sync_completions(client, sync, lenient):
    with openai.OpenAI(**lenient) as streamer:
        chunks = list(streamer.completions.create(**COMPLETION, **STREAM))
    check_completion(client, sync.completions.create(**COMPLETION), chunks)


async def plain_and_streamed(create, body):
    reply, stream = await asyncio.gather(create(**body), create(**body, **STREAM))
    return reply, [chunk async for chunk in stream]


def test_async_chat(client, settings):
    async def run():
        async with openai.AsyncOpenAI(**settings) as api:
            return await plain_and_streamed(api.chat.completions.create, CHAT)

    check_chat(client, *asyncio.run(run()))


def test_async_completions(client, lenient):
    async def run():
        async with openai.AsyncOpenAI(**lenient) as api:
            return await plain_and_streamed(api.completions.create, COMPLETION)

    check_completion(client, *asyncio.run(run()))


def test_the_stream_helper_and_its_message_as_history(sync):
    body = CHAT | {"n": 1}
    with sync.chat.completions.stream(**body) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert message.content == sync.chat.completions.create(**body).choices[0].message.content
    history = [*HELLO, message, {"role": "user", "content": "And now?"}]
    reply = sync.chat.completions.create(**body | {"messages": history})
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_models(sync):
    (model,) = sync.models.list()
    assert sync.models.retrieve("any") == model


def test_errors_arrive_as_the_clients_exceptions(sync):
    with pytest.raises(openai.BadRequestError) as caught:
        sync.completions.create(**COMPLETION | {"max_tokens": 10_000})
    assert caught.value.code == "context_length_exceeded"


def test_the_stream_helper_adds_up_several_choices_with_logprobs(sync):
    body = CHAT | {"n": 3}
    with sync.chat.completions.stream(**body) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        choices = stream.current_completion_snapshot.choices
    for choice, whole in zip(choices, sync.chat.completions.create(**body).choices, strict=True):
        assert choice.message.content == whole.message.content
        assert choice.logprobs.content == whole.logprobs.content
    firsts = {}
    for chunk in chunks:
        firsts.setdefault(chunk.choices[0].index, chunk.choices[0].delta.to_dict())
    assert list(firsts.items()) == [(index, {"role": "assistant"}) for index in range(3)]
