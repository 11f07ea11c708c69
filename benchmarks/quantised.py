"""Quantised weights against the same model's safetensors, each other, llama.cpp and OpenVINO."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import logitd
from benchmarks import inputs, openvino_peer
from benchmarks.decoding import GREEDY, SPEED, against_file, decode_speed, short_prompts
from benchmarks.files import MB, replay
from benchmarks.harness import Row, Setup, apart, at_its_best, in_turn, other_process, seconds
from benchmarks.rounding import against_file_in_llama_cpp
from logitd._models.loading.checkpoint import Checkpoint
from tests.gguf.test_types import blocks
from tests.gguf.tiny import write_gguf
from tests.support.quantisers import quantise

CACHE_MB, WINDOW, STEPS = 256, 288, 32
CACHE = f"{CACHE_MB}MB"


def scoring(setup: Setup, lm: logitd.LanguageModel, number: int) -> float:
    window = inputs.passage(setup, number, WINDOW + 1)
    body = {"prompt": window, "echo": True, "logprobs": 0, "max_tokens": 0}
    return WINDOW / seconds(lambda: lm.complete(**body))


def decoding(setup: Setup, lm: logitd.LanguageModel, number: int) -> float:
    return decode_speed(lm, short_prompts(setup, number), STEPS, **GREEDY)


def against_safetensors(setup: Setup) -> Iterator[Row]:
    if setup.gguf is None:
        return
    quantised, name = replace(setup, model=str(setup.gguf)), setup.gguf.name

    def start(model: Setup) -> Callable[[int], float]:
        return lambda _: replay(model, [{"completion": {"prompt": "One token"}}]).seconds

    times = in_turn(3, {"ours": start(quantised), "full": start(setup)})
    yield Row(f"start, {name}", times["ours"], "s", "safetensors", times["full"], at_most=1.5)

    lines = ({"completion": {"prompt": inputs.passage(setup, i, WINDOW)}} for i in range(2))
    peak = replay(quantised, lines, "--cache-memory", CACHE).peak_mb
    bound = 1.2 * setup.gguf.stat().st_size / MB + CACHE_MB + 300
    yield Row(f"peak memory, {name}", peak, "MB", "1.2 x file + cache + 300 MB", bound, at_most=1)

    options = {"cache_memory": CACHE, "draft": False}
    with quantised.load(**options) as ours, setup.load(**options) as full:
        for label, speed, target in [("scoring", scoring, None), ("decode", decoding, 1.5)]:
            trials = {"ours": partial(speed, setup, ours), "full": partial(speed, setup, full)}
            speeds = in_turn(setup.rounds, trials)
            yield Row(
                f"{label}, {name}", speeds["ours"], SPEED, "safetensors", speeds["full"], target
            )


def checkpoint_formats(setup: Setup) -> Iterator[Row]:
    """Each decodes against the nearer in size of Q8_0 and `--gguf`."""
    from benchmarks.llama_cpp_peer import convert

    source = Checkpoint.resolve(setup.model).weight_files[0].parent
    files = [convert(setup, "Q8_0"), *filter(None, [setup.gguf])]
    for recipe in "fp8-block", "nvfp4", "w4a16", "awq", "gptq-act-order":
        folder = setup.scratch / f"{Path(setup.model).name}-{recipe}"
        if not folder.exists():
            apart(quantise, source, folder, recipe)
        size = (folder / "model.safetensors").stat().st_size
        file = min(files, key=lambda each, size=size: abs(each.stat().st_size - size))
        yield from _decoding_against(setup, recipe, folder, file)


def _decoding_against(setup: Setup, label: str, model: Path, other: Path) -> Iterator[Row]:
    for dtype in "float32", "int8":
        options = {"cache_memory": CACHE, "draft": False, "dtype": dtype}
        ours, theirs = (replace(setup, model=str(each)) for each in (model, other))
        with ours.load(**options) as first, theirs.load(**options) as second:
            trials = {lm: partial(decoding, setup, lm) for lm in (first, second)}
            speeds = in_turn(setup.rounds, trials)
        name = f"decode, {label}, {dtype}"
        yield Row(name, speeds[first], SPEED, other.name, speeds[second], 0.85)


def _in_random_blocks(setup: Setup, format: str) -> Path:
    """`--gguf` with every matrix in one type. Quantising to a grid would take far longer."""
    if (path := setup.scratch / f"random-{format}.gguf").exists():
        return path
    reader, kind = gguf.GGUFReader(setup.gguf), gguf.GGMLQuantizationType[format]
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    random, tensors = np.random.default_rng(0), {}
    for tensor in reader.tensors:
        tensors[tensor.name] = tensor.data
        if len(tensor.shape) == 2:
            chosen = random.choice(blocks(kind), int(tensor.n_elements) // 256)
            tensors[tensor.name] = chosen.reshape(tensor.shape[1], -1), kind
    return write_gguf(path, keys, tensors, keys.pop("general.architecture"))


def grid_formats(setup: Setup) -> Iterator[Row]:
    """Each decodes against the K type nearest in size. Rows must be multiples of 256."""
    for format in "IQ1_S", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S":
        nearest = "Q3_K" if format.startswith("IQ3") else "Q2_K"
        files = (_in_random_blocks(setup, each) for each in (format, nearest))
        yield from _decoding_against(setup, format, *files)


def against_llama_cpp(setup: Setup) -> Iterator[Row]:
    if (file := setup.gguf) is None:
        return
    quantised, against = replace(setup, model=str(file)), "llama.cpp on that file"
    targets = {"float32": None, "int16": None, "int8": 1.4}
    yield from against_file_in_llama_cpp(quantised, file, f"scoring, {file.name}", against, targets)
    name = f"decode, {file.name}"
    yield from against_file(quantised, file, name, against, {"float32": 1, "int8": 1.25})


def against_openvino(setup: Setup) -> Iterator[Row]:
    if (file := setup.gguf) is None:
        return
    quantised, against = replace(setup, model=str(file)), f"OpenVINO on {file.name}"
    options = {"cache_memory": CACHE, "draft": False}
    with (
        quantised.load(**options, dtype="int8") as own_codes,
        setup.load(**options, dtype="int8") as rounded,
        other_process() as process,
    ):

        def peer_scoring(precision: str, number: int) -> float:
            given = setup, file, precision, inputs.passage(setup, number, WINDOW)
            return process.submit(openvino_peer.prefill_speed, *given).result()

        def peer_decoding(precision: str, number: int) -> float:
            given = setup, file, precision, short_prompts(setup, number)[0], STEPS
            return process.submit(openvino_peer.decode_speed, *given).result()

        models = {file.name: own_codes, "safetensors": rounded}
        for label, speed, peer in (
            ("scoring", scoring, peer_scoring),
            ("decode", decoding, peer_decoding),
        ):
            trials = {name: partial(speed, setup, lm) for name, lm in models.items()}
            trials |= {each: partial(peer, each) for each in openvino_peer.PRECISIONS}
            speeds = in_turn(setup.rounds, trials)
            ours = {name: speeds.pop(name) for name in models}
            best = at_its_best(against, speeds)
            for name, own in ours.items():
                target = 1.3 if (label, name) == ("scoring", "safetensors") else None
                yield Row(f"{label}, {name}, int8", own, SPEED, *best, target)
