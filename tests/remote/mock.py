"""An OpenAI-compatible server on loopback whose answers a test writes."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "sk-remote-77"


class Answer(NamedTuple):
    body: object
    status: int | None = 200
    """None hangs up."""
    headers: tuple = ()


def listing(name="theirs", owner="them", **fields):
    return lambda: Answer({"data": [{"id": name, "owned_by": owner, **fields}, {"id": "second"}]})


def completion(*choices, **fields):
    numbered = [{"index": i, "finish_reason": "length", **c} for i, c in enumerate(choices)]
    return {
        "id": "x",
        "object": "text_completion",
        "model": "theirs",
        "choices": numbered,
        **fields,
    }


def ignoring_echo(body):
    """As llama.cpp's server does: only new text, with logprobs in the shape of chat's."""
    entry = {"id": 9, "token": " sea", "bytes": [32, 115, 101, 97], "logprob": -1.5}
    top = [{"id": 3, "token": " sky", "bytes": [32, 115, 107, 121], "logprob": -0.5}]
    logprobs = {"content": [entry | {"top_logprobs": top}]} if body.get("logprobs") else None
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
    return Answer(completion({"text": " sea", "logprobs": logprobs}, usage=usage))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.models())

    def do_POST(self):
        if not (data := self.rfile.read(int(self.headers["Content-Length"]))):
            return  # The client has left.
        body = json.loads(data)
        self.server.received.append(body)
        self.server.headers = self.headers
        self._send(self.server.answer(body))

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _send(self, answer):
        if answer.status is None:
            return
        if isinstance(answer.body, Iterator):
            self._pour(answer.body)
            return
        data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        for name, value in (*answer.headers, ("Content-Length", len(data))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def _pour(self, pieces):
        self.send_response(200)
        self.end_headers()
        self.wfile.writelines(pieces)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def mock_engine():
    """Yields the server, with `url`, `received`, and functions `answer` and `models` to replace."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.received, server.answer, server.models = [], ignoring_echo, listing()
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
