"""transformers in float32, as the independent source of right answers."""

import functools

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-70m"


@functools.lru_cache(maxsize=2)
def reference_model(model):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    multimodal = hasattr(AutoConfig.from_pretrained(str(model)), "text_config")
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return auto.from_pretrained(
        str(model), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def reference_logprobs(model, tokens):
    """Row i is the distribution of the token after `tokens[i]`."""
    import torch

    with torch.inference_mode():
        logits = reference_model(model)(torch.tensor(np.asarray([tokens], np.int64))).logits[0]
        return logits.log_softmax(-1).numpy()
