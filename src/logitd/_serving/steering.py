"""Turns a request's grammar, transitions, beam and sampler fields into what the jobs take."""

import base64
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from logitd._engine.budget.account import Account
from logitd._engine.jobs.constraint import Constraint
from logitd._engine.jobs.search.program import MakeProgram
from logitd._engine.jobs.transitions import Transitions
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._protocol.requests import GenerationRequest, Language
from logitd._samplers.beam import beam_search
from logitd._samplers.python.host import load_sampler
from logitd._samplers.python.public import Program
from logitd._text.chat.forms import ReplyForm
from logitd._text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from logitd._grammar.compiler import Grammars
    from logitd._samplers.wasm.sandbox import Sandbox


class Steering:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._limits = limits
        self._lock = threading.Lock()
        self._grammars: Grammars | None = None
        self._sandbox: Sandbox | None = None

    # Both are slow to import, so they wait for their first use.
    @property
    def grammars(self) -> "Grammars":
        with self._lock:
            if self._grammars is None:
                from logitd._grammar.compiler import Grammars

                self._grammars = Grammars(self._tokenizer, self._vocab_size, self._limits)
            return self._grammars

    @property
    def sandbox(self) -> "Sandbox":
        with self._lock:
            if self._sandbox is None:
                from logitd._samplers.wasm.sandbox import Sandbox

                self._sandbox = Sandbox(self._tokenizer, self._vocab_size, self._limits)
            return self._sandbox

    def grammar(
        self, language: Language | None, form: ReplyForm | None = None
    ) -> Constraint | None:
        if language is None:
            return None
        grammars = self.grammars
        kind, source, param = language
        if kind == "json_object":
            return grammars.json_object(param, form)
        compile_as: Callable[..., Constraint] = getattr(grammars, kind)
        return compile_as(source, param, form)

    def transitions(self, request: GenerationRequest) -> Constraint | None:
        table = request.transitions
        return Transitions(table.states, table.weights, self._vocab_size) if table else None

    def program(self, request: GenerationRequest, account: Account) -> MakeProgram | None:
        if (width := request.beams) is not None:
            stated = next(
                (name for name in ("beam_width", "num_beams") if request.gives(name)), "n"
            )
            self._check_rows(width, stated)
            return beam_search(width, request.length_penalty)
        if request.sampler is not None:
            sampler = request.sampler.value
            if isinstance(sampler, Program):
                self._check_rows(request.n, "n")
            return load_sampler(sampler, self._vocabulary, account)
        if request.sampler_wasm is None:
            return None
        self._check_rows(request.n, "n")
        module = _module(request.sampler_wasm)
        return self.sandbox.load(module, request.sampler_args or "", account)

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()

    @functools.cached_property
    def _vocabulary(self) -> tuple[bytes, ...]:
        """The bytes of each of the head's rows. One that the tokenizer lacks has none."""
        known = self._tokenizer.token_bytes[: self._vocab_size]
        return (*known, *[b""] * (self._vocab_size - len(known)))

    def _check_rows(self, rows: int, param: str) -> None:
        limit = self._limits.max_sampler_rows
        if rows > limit:
            raise RequestError(
                f"`{param}` is {rows:,}, and a beam or a sampler program may have {limit:,} rows "
                "(--max-sampler-rows).",
                param,
            )


def _module(text: str) -> bytes:
    try:
        # The `base64` command wraps its lines.
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise RequestError(
            "`sampler_wasm` should be a WebAssembly module in base64, and it is not base64.",
            "sampler_wasm",
            "sampler_error",
        ) from None
