"""Where a model comes from. A family sees transformers' config keys and tensor names alone."""

import re
from collections.abc import Mapping

from logitd._models.config import Config
from logitd._models.gguf.checkpoint import GgufCheckpoint
from logitd._models.gguf.tensors import renamed_tensors
from logitd._models.heads.backbone import HEAD_TENSORS, backbone_config
from logitd._models.loading.checkpoint import Checkpoint, UnsupportedModelError
from logitd._models.quantised.methods import Quantisation
from logitd._models.tensors import Tensor, read_safetensors

# Wrappers that a checkpoint may or may not have been saved inside.
WRAPPERS = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)+")
# Buffers that old checkpoints stored, and the parts of a model that text never reaches.
UNUSED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|inv_freq$"
    r"|^(vision_tower|vision_embedder|visual|embed_vision|multi_modal_projector)\."
    r"|^(audio_tower|embed_audio|mtp)\."
)


class ModelSource:
    """A checkpoint's or a GGUF file's config and tensors, under transformers' names."""

    def __init__(self, checkpoint: Checkpoint | GgufCheckpoint) -> None:
        backbone = backbone_config(checkpoint) if isinstance(checkpoint, Checkpoint) else None
        config = backbone or checkpoint.config
        self._heads = HEAD_TENSORS if backbone else frozenset()
        self.config = Config(checkpoint.name, config)
        self.quantisation = Quantisation(self.config)
        self._checkpoint = checkpoint
        self._renamed = None
        if isinstance(checkpoint, GgufCheckpoint):
            self._renamed = renamed_tensors(checkpoint.file, config)

    def tensors(self) -> Mapping[str, Tensor]:
        """Those of the language model. Called only once the config is accepted."""
        if self._renamed is not None:
            return self._renamed
        files = self._checkpoint.weight_files
        if files[0].suffix != ".safetensors":
            raise UnsupportedModelError(
                f"The cpu backend reads safetensors, and {self.config.model} has only pickled "
                "weights."
            )
        named = ((WRAPPERS.sub("", t.name), t) for path in files for t in read_safetensors(path))
        tensors = {n: t for n, t in named if not (UNUSED.search(n) or n in self._heads)}
        return self.quantisation.joined(tensors)
