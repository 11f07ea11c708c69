"""Reading a server's replies, and requests whose connection a test controls."""

import http.client
import json
from contextlib import contextmanager
from urllib.parse import urlsplit

HELLO = [{"role": "user", "content": "Is the sea calm?"}]
ENDLESS = {"prompt": "The sea", "max_tokens": 190_000, "ignore_eos": True}


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    (error,) = response.json().values()
    assert list(error) == ["message", "type", "param", "code"]
    return error


def events_of(data: bytes):
    """The payloads of a whole event stream: parsed JSON, or the string `[DONE]`."""
    *events, rest = data.split(b"\n\n")
    assert rest == b""
    assert all(event.startswith(b"data: ") for event in events)
    return ["[DONE]" if event == b"data: [DONE]" else json.loads(event[6:]) for event in events]


@contextmanager
def open_request(url, body, path="/v1/completions"):
    """Sends a request and yields its connection, unread. Leaving the block hangs up."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("POST", path, json.dumps(body))
        yield connection
    finally:
        connection.close()
