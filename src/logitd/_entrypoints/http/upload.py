"""A request's body, counted against the budget as it arrives and again before it is parsed."""

import asyncio

from starlette.requests import Request

from logitd._engine.budget.account import Account
from logitd._entrypoints.http.watcher import RequestWatcher
from logitd._protocol.errors import RequestError
from logitd._protocol.outline import measure
from logitd._protocol.wire import loads

# A client must send this much, or the rest of its body, within each timeout.
_PROGRESS_BYTES = 64 << 10
# A short body is not worth measuring: this many times its length covers any JSON.
_SHORT_BODY = 4096
_MOST_EXPANSION = 80


async def receive_body(
    request: Request, watcher: RequestWatcher, limit: int, timeout: float
) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    account, body, due = watcher.account, bytearray(), _PROGRESS_BYTES
    clock = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(timeout) as deadline:
            async for piece in request.stream():
                _check_size(len(body) + len(piece), limit)
                account.held += len(piece)
                if not account.cover(0, watcher.wake):
                    # Unread, the socket holds the client back. That wait is not its fault.
                    deadline.reschedule(None)
                    while not account.cover(0, watcher.wake):
                        await watcher.news()
                    due = 0
                body += piece
                if len(body) >= due:
                    due = len(body) + _PROGRESS_BYTES
                    deadline.reschedule(clock() + timeout)
    except TimeoutError:
        raise RequestError(
            f"The upload stalled after {len(body):,} bytes, for {timeout:g} s (--client-timeout).",
            code="upload_stalled",
            status=408,
        ) from None
    return body


def parse_body(body: bytearray, account: Account) -> object:
    """Parses and empties `body`, and charges the account for the value in its place."""
    length = len(body)
    if length <= _SHORT_BODY:
        account.take(length * _MOST_EXPANSION)
        return loads(body)
    size = measure(body, account.pace)
    account.take(size.parsed + size.parser)
    value = loads(body, depth_checked=True)
    body.clear()
    account.give_back(length + size.parser)
    account.pace()
    return value


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(
            f"The body is larger than the limit of {limit:,} bytes (--max-body-size).",
            code="body_too_large",
            status=413,
        )
