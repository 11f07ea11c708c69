"""The two wire shapes of the same questions."""

from logitd._engine.budget.account import Account
from logitd._interface.service import Json
from logitd._protocol.decisions import (
    Choice,
    DecisionQuestion,
    DecisionRequest,
    SystemOneQuestion,
    SystemOneRequest,
    as_text,
)
from logitd._serving.decisions.question import AnswerOption, Question, QuestionWords, Shot
from logitd._serving.decisions.task import QuestionsTask
from logitd._serving.decisions.verdict import Verdict
from logitd._serving.model import Model


def _options(choices: list[Choice]) -> list[AnswerOption]:
    return [AnswerOption(choice.value, choice.description) for choice in choices]


class DecisionTask(QuestionsTask):
    def __init__(self, model: Model, request: DecisionRequest, account: Account) -> None:
        self._names = [question.name for question in request.questions]
        questions = [self._question(given, n) for n, given in enumerate(request.questions)]
        super().__init__(model, request, request.input, "input", questions, account)

    @staticmethod
    def _question(given: DecisionQuestion, number: int) -> Question:
        param, name = f"questions[{number}]", given.name or str(number)
        options = [AnswerOption(True), AnswerOption(False)]
        if given.choices:
            options = _options(given.choices)
        elif given.levels:
            options = [AnswerOption(level.label, level.description) for level in given.levels]
        shots = []
        for example in given.examples or ():
            own = _options(example.choices) if example.choices else options
            words = given.instructions if example.instructions is None else example.instructions
            answer = [option.value for option in own].index(example.value)
            shots.append(Shot(example.input, Question("choice", words, own, param), answer))
        return Question(given.type, given.instructions, options, param, shots, name)

    def _shaped(self, verdicts: list[Verdict], tokens: int, cached: int) -> Json:
        usage = {
            "input_tokens": tokens,
            "input_tokens_details": {
                "cached_tokens": cached,
                "cache_write_tokens": tokens - cached,
            },
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tokens,
        }
        return {"answers": list(map(self._answer, self._names, verdicts)), "usage": usage}

    @staticmethod
    def _answer(name: str | None, verdict: Verdict) -> Json:
        kind, options = verdict.question.kind, verdict.question.options
        answer: Json = {"type": kind, "name": name}
        if kind == "predicate":
            return answer | {"probability": verdict.probabilities[0]} | verdict.fields()
        probabilities = [
            ({"value": value} if kind == "choice" else {"value": number, "label": value})
            | {"probability": verdict.probabilities[number]}
            for number, (value, _) in enumerate(options)
        ]
        return answer | verdict.fields() | {"probabilities": probabilities}


class SystemOneTask(QuestionsTask):
    def __init__(self, model: Model, request: SystemOneRequest, account: Account) -> None:
        self._given = request.questions
        questions = [self._question(given, name) for name, given in self._given.items()]
        super().__init__(model, request, request.state, "state", questions, account)

    @staticmethod
    def _question(given: SystemOneQuestion, name: str) -> Question:
        criteria, values = given.criteria, given.criteria
        if given.type == "noul":
            criteria, values = {key: criteria.get(key) for key in ("true", "false")}, [True, False]
        if given.type == "score":
            options = [AnswerOption(as_text(level)) for level in criteria]
            criteria = {str(number): level for number, level in enumerate(criteria)}
        else:
            options = list(map(AnswerOption, values, map(as_text, criteria.values())))
        return Question(
            "predicate" if given.type == "noul" else given.type,
            as_text(given.instructions),
            options,
            f"questions.{name}",
            given=QuestionWords(name, given.instructions, [*criteria], [*criteria.values()]),
        )

    def _shaped(self, verdicts: list[Verdict], tokens: int, cached: int) -> Json:
        answers = map(self._answer, self._given.values(), verdicts)
        return {
            "answers": dict(zip(self._given, answers, strict=True)),
            "usage": {"input_tokens": tokens, "output_tokens": 0},
        }

    @staticmethod
    def _answer(given: SystemOneQuestion, verdict: Verdict) -> Json:
        answer: Json = {"type": given.type}
        if given.type == "noul":
            return answer | {"noul": verdict.probabilities[0]} | verdict.fields()
        options = given.criteria
        if given.type == "score":
            options = answer["legend"] = {str(n): level for n, level in enumerate(given.criteria)}
        probabilities = dict(zip(options, verdict.probabilities, strict=True))
        return answer | verdict.fields() | {"probabilities": probabilities}
