"""The branches of a search, and how a program's entries grow and cut them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._engine.jobs.branch import History, ReportedLogprobs, SamplingRules, appended
from logitd._engine.jobs.constraint import Constraint
from logitd._engine.jobs.generation import Ending, Entry, Generation
from logitd._engine.jobs.search.program import Op, PlanEntry, ProgramError, ProgramRow, RowStatus
from logitd._protocol.errors import RequestError

_ENDED = {
    None: RowStatus.LIVE,
    Ending.EOS: RowStatus.EOS,
    Ending.STOP_STRING: RowStatus.STOP,
    Ending.COMPLETE: RowStatus.STOP,
    Ending.LENGTH: RowStatus.MAX_TOKENS,
    Ending.CONTENT_FILTER: RowStatus.CONTENT_FILTER,
}


@dataclass(eq=False, slots=True)
class NextLogprobs:
    """The logprobs of the token after a history. Branches with that history share them."""

    raw: Floats
    steered: Floats
    report: ReportedLogprobs | None
    distribution: _native.Distribution | None = None


@dataclass(eq=False, slots=True)
class SearchBranch:
    history: History
    path: Ids
    """The prompt and the history."""
    sums: list[float]
    """Item i is the raw logprob of the first i tokens. It falls behind when tokens are forced."""
    constraints: Sequence[Constraint]
    stream: int
    draws: int = 0
    score: float = 0.0
    tag: object = 0
    next_logprobs: NextLogprobs | None = None

    @property
    def scored(self) -> int:
        return len(self.sums) - 1

    @property
    def ending(self) -> Ending:
        """Why it ends, if it is handed in as it stands."""
        if self.history.ending:
            return self.history.ending
        complete = all(constraint.complete for constraint in self.constraints)
        return Ending.COMPLETE if complete else Ending.LENGTH


def ancestor(history: History, length: int) -> History:
    while history.length > length and history.parent:
        history = history.parent
    return history


class BranchExtender:
    """Extends and rewinds a search's branches, under one prompt's sampling rules."""

    def __init__(self, generation: Generation, rules: SamplingRules) -> None:
        self._generation = generation
        self._rules = rules
        self._start = len(generation.prompt)
        wanted = generation.logprobs is not None
        self._reports_raw = wanted and not generation.processed_logprobs
        self._reports_processed = wanted and generation.processed_logprobs

    def root(self, stream: int) -> SearchBranch:
        constraints = [constraint.copy() for constraint in self._generation.constraints]
        return SearchBranch(
            self._rules.start(), self._generation.prompt, [0.0], constraints, stream
        )

    def next_logprobs(self, branch: SearchBranch, raw: Floats, log_sum_exp: float) -> NextLogprobs:
        rules = self._rules
        steered = raw.copy() if rules.steers or self._reports_raw else raw
        rules.steer(steered, log_sum_exp, branch.path, branch.constraints)
        return NextLogprobs(raw, steered, self._report(raw))

    def catch_up(self, branch: SearchBranch, rows: Floats) -> None:
        """Score the next forced tokens, given the distributions that come before them."""
        nodes, node = [], ancestor(branch.history, branch.scored + len(rows))
        while node.length > branch.scored and node.parent:
            nodes.append(node)
            node = node.parent
        for node, row in zip(reversed(nodes), rows, strict=False):
            node.entry = self._forced_entry(node.token, self._report(row))
            branch.sums.append(branch.sums[-1] + float(row[node.token]))

    def show(self, branch: SearchBranch) -> ProgramRow:
        return ProgramRow(
            branch.path[self._start :],
            branch.next_logprobs.steered if branch.next_logprobs else None,
            _ENDED[branch.history.ending],
            branch.sums[-1],
            branch.score,
            branch.tag,
            partial(self._ends_with, branch),
        )

    def grow(self, branch: SearchBranch, entry: PlanEntry) -> None:
        """Apply an entry to a branch that nothing else uses."""
        branch.score, branch.tag = entry.score, entry.tag
        if entry.back:
            self._go_back(branch, entry)
        if entry.op == Op.SAMPLE:
            self._sample(branch, entry)
        elif entry.op == Op.TOKENS:
            self._force(branch, entry.row, entry.tokens)
        elif entry.op == Op.TEXT:
            tokens = self._generation.tokenizer.encode_fragment(entry.text)
            self._force(branch, entry.row, tokens[: self._generation.max_tokens].tolist())
        branch.next_logprobs = None

    def _go_back(self, branch: SearchBranch, entry: PlanEntry) -> None:
        length = branch.history.length - entry.back
        if entry.op == Op.SAMPLE:
            raise ProgramError(f"set back on a SAMPLE of row {entry.row}, where it must be 0")
        if length < 0:
            raise ProgramError(
                f"went back {entry.back:,} in row {entry.row}, whose len is {branch.history.length}"
            )
        branch.history = ancestor(branch.history, length)
        branch.path = branch.path[: -entry.back]
        branch.next_logprobs = None
        del branch.sums[length + 1 :]
        for constraint in branch.constraints:
            constraint.retreat(entry.back)

    def _sample(self, branch: SearchBranch, entry: PlanEntry) -> None:
        rules, next_logprobs = self._rules, branch.next_logprobs
        if next_logprobs is None:
            raise ProgramError(f"sampled row {entry.row}, which has ended")
        if entry.logits is None:
            if next_logprobs.distribution is None:
                next_logprobs.distribution = rules.shape(next_logprobs.steered, branch.history)
            distribution = next_logprobs.distribution
        else:
            try:
                distribution = rules.shape(entry.logits, branch.history)
            except RequestError:
                raise ProgramError(f"masked every token of row {entry.row}") from None
        token = distribution.draw(rules.key, branch.stream, branch.draws)
        report = (
            rules.report(distribution.logprobs())
            if self._reports_processed
            else next_logprobs.report
        )
        self._append(branch, token, report.entries([token])[0] if report else None)
        branch.sums.append(branch.sums[-1] + float(next_logprobs.raw[token]))
        branch.path = appended(branch.path, (token,))

    def _force(self, branch: SearchBranch, row: int, tokens: Sequence[int]) -> None:
        if tokens and branch.history.ending:
            raise ProgramError(f"appended to row {row}, which has ended")
        next_logprobs, before = branch.next_logprobs, branch.history.length
        for token in tokens:
            if not self._rules.can_draw(token):
                raise ProgramError(f"appended token {token}, which is not in the vocabulary")
            if self._rules.ends_too_soon(branch.history, token):
                raise ProgramError(f"appended token {token} to row {row} before `min_tokens`")
            if not all(constraint.allows(token) for constraint in branch.constraints):
                text = self._generation.tokenizer.token_bytes[token].decode(errors="replace")
                raise ProgramError(
                    f"appended token {token} ({text!r}) to row {row}, where the request's grammar "
                    "or transitions forbid it"
                )
            # Only the first token's distribution is at hand. `catch_up` does the rest.
            entry = self._forced_entry(token, next_logprobs.report) if next_logprobs else None
            self._append(branch, token, entry)
            if next_logprobs:
                branch.sums.append(branch.sums[-1] + float(next_logprobs.raw[token]))
                next_logprobs = None
            if branch.history.ending:
                break
        branch.path = appended(branch.path, tokens[: branch.history.length - before])

    def _append(self, branch: SearchBranch, token: int, entry: Entry | None) -> None:
        branch.history = self._rules.extend(branch.history, token, entry, branch.constraints)
        branch.draws += 1

    def _ends_with(self, branch: SearchBranch, token: int) -> bool:
        constraints = [constraint.copy() for constraint in branch.constraints]
        return self._rules.extend(branch.history, token, None, constraints).ending is not None

    def _report(self, raw: Floats) -> ReportedLogprobs | None:
        return self._rules.report(raw) if self._reports_raw else None

    def _forced_entry(self, token: int, report: ReportedLogprobs | None) -> Entry | None:
        if self._reports_processed:
            certain = np.full(self._generation.logprob_ids.max(initial=token) + 1, -np.inf, "f4")
            certain[token] = 0
            report = self._rules.report(certain)
        return report.entries([token])[0] if report else None
