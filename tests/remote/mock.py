"""An OpenAI-compatible server on loopback whose answers a test writes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Answer(NamedTuple):
    body: object
    status: int | None = 200
    """None hangs up."""
    headers: tuple = ()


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
        self._send(Answer({"data": [{"id": "theirs", "owned_by": "them"}, {"id": "second"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append(body)
        self.server.headers = self.headers
        self._send(self.server.answer(body))

    def _send(self, answer):
        if answer.status is None:
            return
        data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        for name, value in (*answer.headers, ("Content-Length", len(data))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def mock_engine():
    """Yields the server, with `url`, `received` and a function `answer` to replace."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.received, server.answer = [], ignoring_echo
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
