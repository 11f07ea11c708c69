"""OpenVINO GenAI, on a GGUF file as it is. Each function is meant for a process of its own."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Setup, seconds

# Its precision hints. Which is quicker depends on the processor.
PRECISIONS = ("f32", "bf16")


@cache
def _pipeline(threads: int, file: Path, precision: str) -> Any:
    sys.modules["openvino_telemetry"] = None  # With it, importing openvino sends a usage report.
    import openvino_genai

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    return openvino_genai.LLMPipeline(str(file), "CPU", **settings)


def _generate(setup: Setup, file: Path, precision: str, prompt: list[int], count: int) -> Any:
    pipeline = _pipeline(setup.threads, file, precision)
    import openvino

    ids = openvino.Tensor(np.array([prompt], np.int64))
    return pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)


def prefill_speed(setup: Setup, file: Path, precision: str, window: list[int]) -> float:
    """Its head runs for the last token only, which is less work than scoring."""
    _generate(setup, file, precision, window[::-1], 1)
    return len(window) / seconds(lambda: _generate(setup, file, precision, window, 1))


def decode_speed(setup: Setup, file: Path, precision: str, prompt: list[int], steps: int) -> float:
    metrics = _generate(setup, file, precision, prompt, steps + 1).perf_metrics
    return 1000 / float(metrics.get_tpot().mean)
