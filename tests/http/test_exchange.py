"""Timing races that a real engine cannot be made to hit on demand."""

import asyncio
from types import SimpleNamespace

from logitd._engine.budget.account import Budget
from logitd._entrypoints.http.exchange import Exchange
from logitd._entrypoints.http.settings import ServerSettings
from logitd._entrypoints.http.state import ServerState
from logitd._interface.options import Options
from logitd._interface.service import Route, Timing


class StallingCall:
    """Makes its second chunk just after the first was written, and then stalls."""

    streamed, finished, timing = True, False, Timing(0)

    def __init__(self):
        self.pending = [{"number": 1}]

    def watch(self, wake):
        self.wake = wake
        wake()

    def chunks(self):
        chunks, self.pending = self.pending, []
        return chunks

    def on_written(self, data):
        if b"1" in data:
            self.pending = [{"number": 2}]
        elif b"2" in data:
            self.finished = True
        self.wake()

    def cancel(self):
        pass


def test_a_gathered_token_is_sent_even_if_no_other_follows():
    call, written = StallingCall(), []
    service = SimpleNamespace(options=Options(), budget=Budget(10**9), submit=lambda *_: call)

    async def send(message):
        if "body" in message:
            written.append(message["body"])
            asyncio.get_running_loop().call_soon(call.on_written, message["body"])

    async def run():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b"{}"})
        exchange = Exchange(ServerState(service, ServerSettings()), Route.COMPLETIONS)
        await asyncio.wait_for(exchange({"type": "http", "headers": []}, messages.get, send), 30)

    asyncio.run(run())
    assert written == [b'data: {"number":1}\n\n', b'data: {"number":2}\n\n', b"data: [DONE]\n\n"]
