"""Shows rows to a module, and reads back its plan, trusting nothing that it wrote."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats
from logitd._engine.jobs.search.program import (
    Op,
    PlanEntry,
    ProgramError,
    ProgramNotes,
    ProgramRow,
    ProgramSetup,
    SearchProgram,
    StepPlan,
)
from logitd._samplers.wasm import layout
from logitd._samplers.wasm.guest import CompiledModule, Guest, RequestQuota
from logitd._samplers.wasm.layout import NEXT, ROW, WORD, BufferLayout, PackedVocabulary

MAX_LOG = 64 * 1024
MAX_RESULT = 1024 * 1024
MAX_TEXT = 64 * 1024


class StepTrace(NamedTuple):
    """One step's rows, plan and log, as `watch_steps` reports them."""

    number: int
    rows: Sequence[ProgramRow]
    plan: StepPlan
    log: str


class WasmProgram(SearchProgram):
    field = "sampler_wasm"
    holds_gil = False

    def __init__(
        self,
        module: CompiledModule,
        vocabulary: PackedVocabulary,
        args: bytes,
        quota: RequestQuota,
        watcher: Callable[[StepTrace], None] | None,
        setup: ProgramSetup,
    ) -> None:
        self._setup = setup
        self._quota = quota
        self._watcher = watcher
        self._steps = 0
        self._log = b""
        self._log_size = 0
        self._result: bytes | None = None
        size = BufferLayout(0, setup, vocabulary, args).end + layout.ALIGNMENT
        self._guest = Guest(module, quota)
        try:
            self._guest.start()
            self._block = BufferLayout(self._guest.alloc(size), setup, vocabulary, args)
        except BaseException:
            self.close()
            raise
        self._write_constants(vocabulary, args)
        self._call_step = self._guest.stepper(self._block.ctx)

    @property
    def notes(self) -> ProgramNotes:
        dropped = self._log_size - len(self._log)
        notice = f"[{dropped:,} earlier bytes dropped]\n" if dropped else ""
        result = None if self._result is None else self._result.decode(errors="replace")
        return ProgramNotes(notice + self._log.decode(errors="replace"), result)

    def step(self, rows: Sequence[ProgramRow]) -> StepPlan:
        self._write_rows(rows)
        try:
            self._call_step()
        except ProgramError as trap:
            try:
                self._read_output()
            except ProgramError:
                raise trap from None
            raise
        log = self._read_output()
        plan = self._read_plan(rows)
        if self._watcher:
            self._watcher(StepTrace(self._steps, rows, plan, log.decode(errors="replace")))
        self._steps += 1
        return plan

    def close(self) -> None:
        self._guest.close()

    def _write(self, address: int, data: bytes | memoryview) -> None:
        self._guest.memory[address : address + len(data)] = data

    def _write_constants(self, vocabulary: PackedVocabulary, args: bytes) -> None:
        block, setup = self._block, self._setup
        self._write(block.eos, np.asarray(setup.eos_ids, "<i4").tobytes())
        self._write(block.prompt, setup.prompt.tobytes())
        self._write(block.args, args)
        self._write(block.vocab_offsets, vocabulary.offsets)
        self._write(block.vocab_bytes, vocabulary.text)
        fixed = layout.CTX_FIXED.pack(
            layout.CTX_SIZE,
            vocabulary.size,
            len(setup.eos_ids),
            block.eos,
            setup.seed,
            setup.max_rows,
            setup.max_tokens,
            len(setup.prompt),
            block.prompt,
            len(args),
            block.args,
            block.vocab_offsets,
            block.vocab_bytes,
        )
        self._write(block.ctx, fixed.ljust(layout.CTX_SIZE, b"\0"))

    def _write_rows(self, rows: Sequence[ProgramRow]) -> None:
        block, memory = self._block, self._guest.memory
        for i, row in enumerate(rows):
            self._write(block.tokens[i], row.tokens.tobytes())
            logits, op = 0, Op.EMIT
            if row.logits is not None:
                logits, op = block.logits[i], Op.SAMPLE
                self._write(logits, row.logits.data.cast("B"))
            shown = (len(row.tokens), block.tokens[i], logits, row.ended, row.logprob)
            ROW.pack_into(memory, block.rows + i * ROW.size, *shown, row.score, row.tag)
            NEXT.pack_into(memory, block.next + i * NEXT.size, i, op, 0, 0, 0, row.score, row.tag)
        fields = (self._steps, len(rows), block.rows, len(rows), block.next)
        layout.CTX_STEP.pack_into(memory, block.ctx + layout.STEP_OFFSET, *fields)

    def _read_output(self) -> bytes:
        """Take the log and the result. Returns what this step logged."""
        address = self._block.ctx + layout.OUTPUT_OFFSET
        log_size, log, result_size, result = layout.CTX_OUTPUT.unpack_from(
            self._guest.memory, address
        )
        if not log_size and not result_size:
            return b""
        held = len(self._log) + len(self._result or b"")
        logged = bytes(self._guest.view(log, log_size, "log")[-MAX_LOG:])
        self._log = (self._log + logged)[-MAX_LOG:]
        self._log_size += log_size
        self._write(address, bytes(WORD))
        if result_size > MAX_RESULT:
            raise ProgramError(
                f"gave a result of {result_size:,} bytes, and the limit is {MAX_RESULT:,}"
            )
        if result_size:
            self._result = bytes(self._guest.view(result, result_size, "result"))
        self._quota.store(len(self._log) + len(self._result or b"") - held)
        return logged

    def _read_plan(self, rows: Sequence[ProgramRow]) -> StepPlan:
        max_rows = self._setup.max_rows
        count, address, hold = layout.CTX_PLAN.unpack_from(
            self._guest.memory, self._block.ctx + layout.PLAN_OFFSET
        )
        if count > 2 * max_rows:
            raise ProgramError(f"set n_next to {count:,}, and there is room for {2 * max_rows:,}")
        listed = NEXT.iter_unpack(bytes(self._guest.view(address, count * NEXT.size, "next")))
        edits: dict[int, Floats | None] = {}
        entries = []
        for row, op, back, size, data, score, tag in listed:
            if row >= len(rows):
                raise ProgramError(f"named row {row:,}, and the last row is {len(rows) - 1}")
            if not score < math.inf:
                raise ProgramError(f"gave row {row} a score of {_name(score)}")
            tokens, text, logits = [], "", None
            if op == Op.SAMPLE:
                if row not in edits:
                    edits[row] = self._read_logits(row, rows[row].logits)
                logits = edits[row]
            elif op == Op.TOKENS:
                tokens = self._read_tokens(data, size)
            elif op == Op.TEXT:
                text = self._read_text(data, size)
            elif op != Op.EMIT:
                raise ProgramError(f"used op {op:,}, and the ops are 0 to 3")
            entries.append(PlanEntry(row, Op(op), back, tokens, text, logits, score, tag))
        if count > max_rows and (kept := sum(e.op != Op.EMIT for e in entries)) > max_rows:
            raise ProgramError(
                f"listed {kept:,} rows, and the limit is {max_rows:,} (--max-sampler-rows)"
            )
        return StepPlan(entries, hold)

    def _read_logits(self, row: int, shown: Floats | None) -> Floats | None:
        """The row's logits if the program changed them, with the host's mask put back."""
        if shown is None:
            return None
        edited = np.frombuffer(self._guest.memory, np.float32, len(shown), self._block.logits[row])
        if (edited == shown).all():
            return None
        edited = edited.copy()
        if not edited.max() < np.inf:
            token = int(np.argmin(edited < np.inf))
            raise ProgramError(
                f"set the logit of token {token} in row {row} to {_name(edited[token])}"
            )
        np.putmask(edited, shown == -np.inf, -np.inf)
        return edited

    def _read_tokens(self, address: int, count: int) -> list[int]:
        data = self._guest.view(address, count * WORD, "a TOKENS entry's data")
        # No row can take more than this many.
        return data[: self._setup.max_tokens * WORD].cast("I").tolist()

    def _read_text(self, address: int, size: int) -> str:
        data = self._guest.view(address, size, "a TEXT entry's data")
        if size > MAX_TEXT:
            raise ProgramError(f"forced {size:,} bytes of text, and the limit is {MAX_TEXT:,}")
        try:
            return bytes(data).decode()
        except UnicodeDecodeError as error:
            raise ProgramError(f"forced text that is not UTF-8, at byte {error.start}") from None


def _name(value: float) -> str:
    return "NaN" if math.isnan(value) else "+inf"
