"""python -m benchmarks.gpu [MODEL]: the torch backend's error and speed, beside transformers'.

The weights are random, at the model's shape, so only its config and tokenizer are read.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

import logitd

DTYPES = ("float32", "bfloat16", "float16")
# Sequences, the tokens of each prompt, and the tokens drawn after it. With none, it is scored.
WORKLOADS = {
    "score 16 x 1,024": (16, 1024, 0),
    "score 1 x 8,192": (1, 8192, 0),
    "sample 1 x 64": (1, 32, 64),
    "sample 16 x 64": (16, 32, 64),
    "sample 256 x 64": (256, 32, 64),
}
ROUNDS = 3
DRAWN = 32

Prompts = list[list[int]]
_random = np.random.default_rng(0)


def write_random(model: str, folder: str, device: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def random_prompts(count: int, length: int) -> Prompts:
    """New each time, so that none is cached."""
    return _random.integers(100, 30_000, (count, length)).tolist()


def scored(lm: logitd.LanguageModel, prompts: Prompts) -> np.ndarray:
    reply = lm.complete(prompt=prompts, echo=True, max_tokens=0, logprobs=0)
    return np.array([choice.logprobs.token_logprobs[1:] for choice in reply.choices])


@torch.inference_mode()
def scored_by_peer(peer: Any, prompts: Prompts) -> np.ndarray:
    ids = torch.tensor(prompts, device=peer.device)
    logprobs = peer(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1)
    return logprobs.gather(2, ids[:, 1:, None])[..., 0].cpu().numpy()


def drawn_alone(lm: logitd.LanguageModel) -> tuple[Prompts, np.ndarray]:
    """A few paths, each sampled by itself, and the logprobs that their drawn tokens had."""
    paths, logprobs = [], []
    settings = {"max_tokens": DRAWN, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    for prompt in random_prompts(4, 32):
        [choice] = lm.complete(prompt=prompt, **settings).choices
        paths.append(prompt + choice.token_ids)
        logprobs.append(choice.logprobs.token_logprobs)
    return paths, np.array(logprobs)


def generate(peer: Any, prompts: Prompts, drawn: int, **options: bool) -> Any:
    ids = torch.tensor(prompts, device=peer.device)
    settings = {"max_new_tokens": drawn, "eos_token_id": None, "do_sample": True, "top_k": 0}
    return peer.generate(ids, attention_mask=torch.ones_like(ids), **settings, **options)


def drawn_alone_by_peer(peer: Any) -> tuple[Prompts, np.ndarray]:
    paths, logprobs = [], []
    for prompt in random_prompts(4, 32):
        output = generate(peer, [prompt], DRAWN, return_dict_in_generate=True, output_logits=True)
        paths.append(output.sequences[0].tolist())
        whole = torch.cat(output.logits).float().log_softmax(-1)
        logprobs.append(whole[range(DRAWN), paths[-1][-DRAWN:]].tolist())
    return paths, np.array(logprobs)


def run_ours(lm: logitd.LanguageModel, prompts: Prompts, drawn: int) -> object:
    if not drawn:
        return scored(lm, prompts)
    return lm.complete(prompt=prompts, max_tokens=drawn, ignore_eos=True)


def run_peer(peer: Any, prompts: Prompts, drawn: int) -> object:
    return generate(peer, prompts, drawn).tolist() if drawn else scored_by_peer(peer, prompts)


def speed(run: Callable[[Prompts, int], object], count: int, length: int, drawn: int) -> float:
    """Tokens a second: the median of a few rounds, after one that warms up."""
    times = []
    for _ in range(ROUNDS + 1):
        prompts, began = random_prompts(count, length), perf_counter()
        run(prompts, drawn)
        times.append(perf_counter() - began)
    return count * (drawn or length) / statistics.median(times[1:])


def distance(found: np.ndarray, expected: np.ndarray) -> str:
    errors = np.abs(found - expected)
    return f"{errors.mean():.2g}, {errors.max():.2g}"


def rows(
    folder: str, device: str, dtype: str, prompts: Prompts, exact: np.ndarray
) -> Iterator[tuple[str, ...]]:
    load = partial(logitd.load, folder, backend="torch", device=device, dtype=dtype)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
    with load() as lm:
        found = scored(lm, prompts), scored_by_peer(peer, prompts)
        yield "distance from cpu", *(distance(each, exact) for each in found)
        paths, drawn = drawn_alone(lm)
    with load() as lm:
        ours = distance(drawn, scored(lm, paths)[:, -DRAWN:])
        paths, drawn = drawn_alone_by_peer(peer)
        theirs = distance(drawn, scored_by_peer(peer, paths)[:, -DRAWN:])
        yield "drawn alone, against scored together", ours, theirs
        for name, shape in WORKLOADS.items():
            speeds = speed(partial(run_ours, lm), *shape), speed(partial(run_peer, peer), *shape)
            yield name, f"{speeds[0]:,.0f}", f"{speeds[1]:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # As in logitd: cuDNN's attention builds a plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder:
        write_random(arguments.model, folder, arguments.device)
        prompts = random_prompts(8, 256)
        with logitd.load(folder, backend="cpu") as lm:
            exact = scored(lm, prompts)
        print("| dtype | | logitd | transformers |\n| --- | --- | --- | --- |")
        for dtype in arguments.dtype:
            for row in rows(folder, arguments.device, dtype, prompts, exact):
                print(f"| {' | '.join([dtype, *row])} |", flush=True)


if __name__ == "__main__":
    main()
