import threading

import pytest

import logitd
from logitd._entrypoints.python.options import make_options
from logitd._opening import open_service
from logitd._protocol.streams import fold

SMALL = {"backend": "cpu", "threads": 1, "cache_memory": "16MB"}
SCORE = {"echo": True, "logprobs": 1, "max_tokens": 0}
HELLO = [{"role": "user", "content": "Is the sea calm?"}]


def load(model, **options):
    return logitd.load(model, **SMALL | options)


def serve(model, **options):
    return open_service(make_options(model, **SMALL | options))


def ask(service, route, **body):
    return service.submit(route, body).result()


def folded(lm, given, **fields):
    """The sum of a stream's chunks, as the reply that it stands for."""
    kind = logitd.ChatCompletion if isinstance(given[0], dict) else logitd.Completion
    chunks = lm.stream(given, stream_options={"include_usage": True}, **fields)
    return kind.model_validate(fold(chunk.model_dump() for chunk in chunks))


def read_stream(call):
    """The chunks, read as the server reads them."""
    ready, chunks = threading.Event(), []
    call.watch(ready.set)
    while True:
        ready.clear()
        finished = call.finished
        chunks += (new := call.chunks())
        if not new:
            if finished:
                return chunks
            assert ready.wait(60)


def refusal(method, *arguments, **body):
    with pytest.raises(logitd.RequestError) as caught:
        method(*arguments, **body)
    return caught.value


def name_bytes(name):
    if name.startswith("bytes:"):
        return bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
    return name.encode()
