"""transformers and lm-evaluation-harness. Each is meant for a process of its own."""

from functools import cache
from typing import Any

from benchmarks.harness import Setup, seconds

FIRST_RESULT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, threads, text = sys.argv[1:]
torch.set_num_threads(int(threads))
ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
with torch.inference_mode():
    print(model(ids).logits.log_softmax(-1)[0, :-1].gather(1, ids[0, 1:, None]).tolist())
"""


def harness_loglikelihoods(
    setup: Setup, backend: str, pairs: list[tuple[str, str]], dtype: str = "float32"
) -> tuple[float, list[float]]:
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    options: dict[str, Any]
    if backend == "hf":
        import torch

        torch.set_num_threads(setup.threads)
        options = {"batch_size": 8, "device": "cpu"}
    else:
        import logitd._entrypoints.lm_eval.model  # noqa: F401 - registers the model

        options = {"backend": "cpu", "threads": setup.threads}
    model = get_model(backend)(pretrained=setup.model, dtype=dtype, **options)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    results: list[tuple[float, bool]] = []
    taken = seconds(lambda: results.extend(model.loglikelihood(requests, disable_tqdm=True)))
    return taken, [logprob for logprob, _ in results]


@cache
def _warm_model(setup: Setup, dtype: str = "float32") -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(setup.threads)
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype).eval()
    model.requires_grad_(False)(torch.arange(64)[None])
    return model


def score_window(
    setup: Setup, window: list[int], dtype: str = "float32"
) -> tuple[float, list[float]]:
    import torch

    model, ids, logprobs = _warm_model(setup, dtype), torch.tensor(window), []

    @torch.inference_mode()
    def score() -> None:
        logits = model(ids[None, :-1], use_cache=False).logits[0].float()
        logprobs.extend(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())

    return seconds(score), logprobs


def whole_rows(setup: Setup, windows: list[list[int]]) -> list[Any]:
    """Every logprob after each token, in bfloat16."""
    import torch

    model = _warm_model(setup, "bfloat16")
    return [model(torch.tensor([w])).logits[0].float().log_softmax(-1).numpy() for w in windows]
