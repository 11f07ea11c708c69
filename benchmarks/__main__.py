"""python -m benchmarks --data FOLDER [WORKLOAD ...]"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    comparing,
    conditioning,
    datasets,
    decoding,
    errors,
    families,
    files,
    heads,
    integers,
    interfaces,
    machine,
    measuring,
    overheads,
    python_samplers,
    quantised,
    rounding,
    scoring,
    tables,
)
from benchmarks.harness import HEADER, Setup
from logitd._interface.options import DEFAULT_MODEL

WORKLOADS = {
    "choices": scoring.choices,
    "choices-llama-cpp": scoring.choices_llama_cpp,
    "perplexity": scoring.perplexity,
    "long-perplexity": scoring.long_perplexity,
    "bfloat16": rounding.against_transformers,
    "bfloat16-llama-cpp": rounding.against_llama_cpp,
    "integers": integers.scoring,
    "integers-models": integers.other_models,
    "integers-decode": integers.decode,
    "integers-llama-cpp": integers.against_q8_0,
    "integers-sizes": integers.sizes,
    "integers-interfaces": interfaces.int8,
    "errors": errors.of_checkpoint,
    "measures": measuring.measures,
    "min-k": measuring.min_k,
    "teacher": datasets.teacher,
    "preferences": datasets.preferences,
    "examples": datasets.examples,
    "piqa-choices": datasets.piqa_choices,
    "chat-scaling": datasets.chat_scaling,
    "decode": decoding.decode,
    "decode-16": decoding.decode_16,
    "long-decode": decoding.long_decode,
    "rollouts": decoding.rollouts,
    "drafting": decoding.drafting,
    "draft-model": decoding.draft_model,
    "crowded": decoding.crowded,
    "million": overheads.million,
    "steering": overheads.steering,
    "python-samplers": python_samplers.idle,
    "particles": conditioning.particles,
    "http": overheads.http,
    "start": files.start,
    "memory": files.memory,
    "scaling": files.scaling,
    "table-scaling": tables.table_scaling,
    "table-shapes": tables.table_shapes,
    "piqa": files.piqa,
    "compare": comparing.compare,
    "gguf": quantised.against_safetensors,
    "gguf-llama-cpp": quantised.against_llama_cpp,
    "gguf-openvino": quantised.against_openvino,
    "formats": quantised.checkpoint_formats,
    "gguf-grids": quantised.grid_formats,
    "gguf-errors": errors.of_file,
    "experts": families.experts,
    "hybrid": families.hybrid,
    "mamba": families.mamba,
    "qwen4": families.qwen4,
    "families-decode": families.decode,
    "decisions": heads.decisions,
    "rerank": heads.rerank,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Runs logitd and its peers in turn. Exits with 1 if a target is missed.",
    )
    parser.add_argument("workloads", nargs="*", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one of the SmolLM2 family")
    parser.add_argument("--gguf", type=Path, help="the model quantised, for the gguf workloads")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="runs to take a median of")
    parser.add_argument("--scratch", type=Path, help="keeps converted models between runs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if any(name.startswith("gguf") for name in arguments.workloads) and not arguments.gguf:
        parser.error("the gguf workloads need --gguf FILE")
    if not (arguments.data / "wikitext2-test.txt").is_file():
        parser.error(f"{arguments.data} lacks wikitext2-test.txt; see docs/performance.md")

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    logging.getLogger("logitd").setLevel(logging.ERROR)
    threads, missed = arguments.threads, False
    print(
        f"{arguments.model} on {threads} threads of {machine.processor()}: "
        f"{machine.peak_flops(threads) / 1e9:.0f} GFLOPS, "
        f"{machine.memory_bandwidth(threads) / 1e9:.1f} GB/s\n\n{HEADER}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.scratch or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        setup = Setup(
            arguments.model, threads, arguments.data, scratch, arguments.rounds, arguments.gguf
        )
        for name in arguments.workloads or WORKLOADS:
            for row in WORKLOADS[name](setup):
                print(row, flush=True)
                missed |= row.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
