"""A decision model and a reranker, with random weights in Qwen3.5-0.8B's shape."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import inputs
from benchmarks.families import with_hybrid
from benchmarks.harness import Row, Setup, apart, at_its_best, in_turn, other_process, seconds
from logitd._interface.service import Route
from logitd._models.heads.find import QWEN3_RERANKER

CACHE = "600MB"
QUESTIONS = {
    "person": {"type": "noul", "instructions": "Is the text about one person?"},
    "neutral": {"type": "noul", "instructions": "Does the text keep a neutral tone?"},
    "topic": {
        "type": "choice",
        "instructions": "What is it about?",
        "criteria": dict.fromkeys(["history", "sport", "science", "the arts"]),
    },
    "reader": {
        "type": "choice",
        "instructions": "Who is it written for?",
        "criteria": {"children": "under twelve", "adults": None, "experts": "in its field"},
    },
    "detail": {
        "type": "score",
        "instructions": "How detailed is it?",
        "criteria": ["a sketch", "an outline", "a full account"],
    },
}
_ASKING = (
    "\n\n{{ question.instructions }}{% for option in question.options %}\n"
    "{{ question.labels[loop.index0] }}. {{ option }} "
    "{{ question.descriptions[loop.index0] or '' }}{% endfor %}\nAnswer:<|mark|>"
)
TEMPLATES = {
    "a prompt each": "{{ state }}" + _ASKING,
    "one prompt": "{{ state }}{% for question in questions %}" + _ASKING + "{% endfor %}",
}
QUERY, PASSAGES = "Which plays did the actor appear in?", 50


def _linked(setup: Setup, name: str, files: dict[str, str]) -> Setup:
    """The hybrid, with more files."""
    base, folder = Path(with_hybrid(setup).model), setup.scratch / name.replace(" ", "-")
    folder.mkdir(exist_ok=True)
    for file in base.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    for file_name, text in files.items():
        (folder / file_name).write_text(text)
    return replace(setup, model=str(folder))


def _text(setup: Setup, number: int, tokens: int) -> str:
    return inputs.tokenizer(setup.model).decode(inputs.passage(setup, number, tokens))


@cache
def _pipeline(setup: Setup) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, pipeline

    torch.set_num_threads(setup.threads)
    # Given only the folder, the pipeline would look for a head of Jev's in this family.
    model = AutoModelForCausalLM.from_pretrained(setup.model)
    decide = pipeline("decision", model=model, tokenizer=setup.model, device="cpu")
    decide({"state": "Warm up.", "questions": QUESTIONS})
    return decide


def _pipeline_seconds(setup: Setup, state: str) -> float:
    return seconds(partial(_pipeline(setup), {"state": state, "questions": QUESTIONS}))


def _prompts(setup: Setup, state: str) -> list[list[int]]:
    """Those of `TEMPLATES["a prompt each"]`, to within a few tokens."""
    prompts = []
    for question in QUESTIONS.values():
        listed = "".join(f"\nA. {each} " for each in question.get("criteria", ["true", "false"]))
        text = f"{state}\n\n{question['instructions']}{listed}\nAnswer:"
        prompts.append(inputs.tokenizer(setup.model).encode(text).tolist())
    return prompts


def decisions(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import SETTINGS, convert_any, forked_seconds

    states = [_text(setup, number, 500) for number in range(setup.rounds)]
    file = convert_any(with_hybrid(setup), "--no-mtp", precision="Q8_0")
    for name, template in TEMPLATES.items():
        model = _linked(setup, f"decider, {name}", {"decision_template.jinja": template})
        settings = SETTINGS if name == "a prompt each" else []
        with model.load(dtype="int8", cache_memory=CACHE) as lm, other_process() as peer:

            def ours(number: int, service: Any = lm._calls.service) -> float:
                body = {"state": states[number], "questions": QUESTIONS, "orderings": 1}
                return seconds(lambda: service.submit(Route.SYSTEMONE, body).result())

            def pipeline(number: int, model: Setup = model) -> float:
                return peer.submit(_pipeline_seconds, model, states[number]).result()

            def llama_cpp(setting: Any, number: int) -> float:
                return apart(forked_seconds, setup, file, setting, _prompts(setup, states[number]))

            lm.complete("Warm up.", max_tokens=1)
            trials = {setting: partial(llama_cpp, setting) for setting in settings}
            times = in_turn(setup.rounds, {"ours": ours, "pipeline": pipeline} | trials)
        work, target = f"five questions, {name}, int8", 3 if settings else None
        yield Row(work, times["ours"], "s", "transformers' pipeline", times["pipeline"], target)
        if settings:
            peer_name, rate = at_its_best("llama.cpp Q8_0", {s: 1 / times[s] for s in settings})
            yield Row(work, times["ours"], "s", peer_name, 1 / rate, 2)


def _save_reranker(base: str, folder: Path) -> None:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(base, device="cpu")
    model.tokenizer.pad_token = model.tokenizer.eos_token
    model.save(str(folder), create_model_card=False)


@cache
def _cross_encoder(setup: Setup) -> Any:
    import torch
    from sentence_transformers import CrossEncoder

    torch.set_num_threads(setup.threads)
    model = CrossEncoder(setup.model, device="cpu")
    model.predict([("Warm", "up.")])
    return model


def _cross_encode(setup: Setup, passages: list[str], batch: int) -> tuple[float, np.ndarray]:
    model, start = _cross_encoder(setup), time.perf_counter()
    scores = model.predict([(QUERY, each) for each in passages], batch_size=batch)
    return time.perf_counter() - start, scores


def rerank(setup: Setup) -> Iterator[Row]:
    """In Qwen3-Reranker's prompt, with passages of 100 tokens."""
    folder = setup.scratch / "reranker"
    if not (folder / "modules.json").exists():
        texts = {"query": "{{ messages[-2].content }}", "document": "{{ messages[-1].content }}"}
        template = QWEN3_RERANKER.format(instruction="Find passages that answer it", **texts)
        base = _linked(setup, "with a template", {"chat_template.jinja": template})
        apart(_save_reranker, base.model, folder)
    model, scores = replace(setup, model=str(folder)), {}
    rounds = [
        [_text(setup, PASSAGES * number + place, 100) for place in range(PASSAGES)]
        for number in range(setup.rounds)
    ]
    with model.load(dtype="int8", cache_memory=CACHE) as lm, other_process() as peer:

        def ours(number: int) -> float:
            start = time.perf_counter()
            results = lm.rerank(QUERY, rounds[number], cache_salt=str(number)).results
            scores.update({each.index: each.relevance_score for each in results})
            return time.perf_counter() - start

        def theirs(batch: int, number: int) -> float:
            took, found = peer.submit(_cross_encode, model, rounds[number], batch).result()
            if (gap := np.mean([abs(scores[place] - x) for place, x in enumerate(found)])) > 0.05:
                raise RuntimeError(f"The two sides' scores differ by {gap:.3f} on average.")
            return took

        lm.rerank("Warm", ["up."])
        trials = {f"batches of {batch}": partial(theirs, batch) for batch in (1, 4, 16)}
        times = in_turn(setup.rounds, {"ours": ours} | trials)
    name, rate = at_its_best("sentence-transformers", {key: 1 / times[key] for key in trials})
    yield Row(f"rerank {PASSAGES} passages, int8", times["ours"], "s", name, 1 / rate, 2)
