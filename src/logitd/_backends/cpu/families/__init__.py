"""From a config's `model_type` to a decoder. Each family puts its own together from parts."""

from collections.abc import Callable

from logitd._backends.cpu.config import Config
from logitd._backends.cpu.decoder import Decoder
from logitd._backends.cpu.families import gemma, gpt2, llama, neox, phi, qwen

FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3_with_vision,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "gpt_neox": neox.neox,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "smollm3": llama.smollm3,
}
_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")


def describe(config: Config) -> Decoder:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        config.refuse("model_type")
    names = config.get("architectures")
    if names and not any(str(name).endswith(_LANGUAGE_MODELS) for name in names):
        config.refuse("architectures")
    if config.get("is_causal") is False:
        config.refuse("is_causal")
    return family(config)
