"""Finds a checkpoint's heads and prompts, and refuses those that we do not apply."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from logitd._models.config import Config
from logitd._models.gguf.checkpoint import GgufCheckpoint
from logitd._models.gguf.text import read_templates
from logitd._models.heads import decision_files as files
from logitd._models.heads.backbone import backbone_config, is_classifier
from logitd._models.heads.decision import AFTER_USER, DecisionForm
from logitd._models.heads.linear import LinearHead
from logitd._models.heads.sentence import MODULES, EmbeddingForm, Framing, SentenceModules
from logitd._models.loading.checkpoint import Checkpoint, content_digest
from logitd._models.loading.locate import AdaptedCheckpoint, Located
from logitd._models.tensors import read_safetensors
from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings

QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    + AFTER_USER
)
_QWEN3_RERANKER_NAME = re.compile(r"qwen3[-_]reranker", re.IGNORECASE)
_RANK_POOLING = 4
# Files that come with a head or a prompt that we lack, and whose it is.
_UNAPPLIED = {
    "joint_head_config.json": "Clef's joint head",
    "head.pt": "a pickled head",
    "head.safetensors": "a head with no judge_config.json",
    "readout.safetensors": "a head with no decision_config.json",
    "value_head.safetensors": "a value head",
    "value_head.bin": "a value head",
    "lev_release.json": "Lev's decision prompt",
    "h2o_lightning_shim.py": "H2O Lightning's decision prompt",
    "helper/shim.py": "OpenJev's decision prompt, which only its GGUF file has as a template",
}


class Classes(NamedTuple):
    labels: tuple[str, ...]
    squash: Literal["softmax", "sigmoid"] | None
    """What makes probabilities of the logits. A regression has none."""
    padding: int | None = None
    """The head reads the last token that is not this one."""


class HeadWeights(NamedTuple):
    linear: LinearHead | None = None
    """Of the classes, or of decisions."""
    steps: Sequence[LinearHead | None] = ()
    """Those of the embedding's form."""
    digest: str = ""
    """Of the files among them that are not the checkpoint's own weights."""

    def check(self, heads: "TaskHeads", width: int, model: str) -> None:
        if self.linear:
            self.linear.check(heads.classes and len(heads.classes.labels), width, model)
        width *= len(heads.embedding.pools) if heads.embedding else 1
        for dense in filter(None, self.steps):
            dense.check(None, width, model)
            width = len(dense.weight)


@dataclass(frozen=True, kw_only=True)
class TaskHeads:
    """Finding them reads no weights. The default is a plain language model."""

    predicts_tokens: bool = True
    classes: Classes | None = None
    decision: DecisionForm | None = None
    embedding: EmbeddingForm | None = None
    framing: Framing | None = None
    """As sentence-transformers saved it."""
    pair_prompt: str | None = None
    """A reranker's, with `{query}`, `{document}` and maybe `{instruction}`."""
    answers: Sequence[int | str] | None = None
    """A reranker's tokens for yes and no."""
    read_weights: Callable[[], HeadWeights] = field(default=HeadWeights, repr=False, compare=False)


def find_heads(model: Located) -> TaskHeads:
    if isinstance(model, GgufCheckpoint):
        return _in_gguf(model)
    if isinstance(model, Checkpoint):
        return _in_folder(model)
    assert isinstance(model, AdaptedCheckpoint)
    heads, folder = find_heads(model.base), model.adapter.folder
    if folder != getattr(model.base, "folder", None):
        _refuse_unapplied(model.name, folder)
        if form := files.saved_form(folder):
            form = replace(form, offsets=heads.decision.offsets if heads.decision else None)
            heads = replace(heads, decision=form)
    if heads.decision and heads.decision.adapter:
        raise LoadError(
            f"{model.base.name} decides with an adapter of its own, and takes no other."
        )
    return heads


def _refuse_unapplied(name: str, folder: Path, applied: str | None = None) -> None:
    found = [
        what for file, what in _UNAPPLIED.items() if file != applied and (folder / file).exists()
    ]
    config, training = (read_settings(folder / f"{n}.json") for n in ("config", "training_config"))
    if "head_dim" in str(training.get("args")):
        found.append("Kev's pointer head")
    if "schema_candidate" in str(read_settings(folder / "schema_config.json").get("task")):
        found.append("Nimble's decision prompt, which only its GGUF file has as a template")
    if config.get("decision_format") or "D1Model" in str(config.get("auto_map")):
        found.append(f"the decision head {config.get('decision_format') or 'D1'}")
    if found:
        raise LoadError(
            f"{name} comes with {found[0]}. logitd does not apply that, and would give the "
            "probabilities of another model."
        )


def _in_folder(checkpoint: Checkpoint) -> TaskHeads:
    name, folder, config = (
        checkpoint.name,
        checkpoint.folder,
        Config(checkpoint.name, checkpoint.config),
    )
    form, cap, file = None, 0.0, None
    if config.get("model_type") == "jev":
        form, cap = files.saved_form(folder, files.jev_offsets(config)), config.number("softcap", 0)
    elif (folder / files.DECIDER).is_file():
        form, file = files.decider_form(folder), "readout.safetensors"
    elif "slots" in read_settings(folder / files.JUDGE):
        (form, cap), file = (
            files.judge_form(folder, str(config.get("model_type"))),
            "head.safetensors",
        )
    _refuse_unapplied(name, folder, file)
    classes = _classes(config) if is_classifier(config.values) else None
    has_linear = bool(form or classes)
    modules = SentenceModules(name, folder) if (folder / MODULES).is_file() else None
    embedding = modules.embedding if modules else None

    def read_weights() -> HeadWeights:
        linear, own = None, [checkpoint.file(file)] if file else []
        if has_linear:
            tensors = (t for path in own or checkpoint.weight_files for t in read_safetensors(path))
            linear = LinearHead.among(tensors, "proj" if form else "score", name)._replace(cap=cap)
        steps: list[LinearHead | None] = []
        for step in embedding.steps if embedding else ():
            own += [checkpoint.file(step.name)] if step else []
            dense = step and LinearHead.among(read_safetensors(own[-1]), "linear", name)
            steps.append(dense and step and dense._replace(cap=step.cap))
        return HeadWeights(linear, steps, content_digest({"cap": cap}, own))

    is_qwen3s = _is_qwen3_reranker(checkpoint)
    answers = (modules and modules.answers) or (
        ("yes", "no") if is_qwen3s and not classes else None
    )
    return TaskHeads(
        predicts_tokens=backbone_config(checkpoint) is None,
        classes=classes,
        decision=form or files.saved_form(folder),
        embedding=embedding,
        framing=modules.framing if modules else None,
        pair_prompt=QWEN3_RERANKER if is_qwen3s else None,
        answers=answers,
        read_weights=read_weights,
    )


def _is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Its weights and its config are a plain Qwen3's, so only its name or its card can tell."""
    config, card = checkpoint.config, checkpoint.folder / "README.md"
    if config.get("model_type") != "qwen3":
        return False
    lines = card.read_text(errors="replace").splitlines() if card.is_file() else []
    names = [*Path(checkpoint.name).parts[-2:], str(config.get("_name_or_path"))]
    names += [line for line in lines if line.startswith("# ")]
    is_flagged = config.get("is_original_qwen3_reranker")
    return bool(is_flagged or any(map(_QWEN3_RERANKER_NAME.search, names)))


def _classes(config: Config) -> Classes:
    names = config.section("id2label").values
    count = len(names) or config.count("num_labels", 2)
    labels = tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(count))
    if len(set(labels)) < count:
        config.reject("id2label", "a different name for each class")
    kind, padding = config.get("problem_type"), config.section("text_config").get("pad_token_id")
    is_each = kind == "multi_label_classification" or count == 1
    return Classes(
        labels,
        "sigmoid" if is_each else None if kind == "regression" else "softmax",
        config.get("pad_token_id") if padding is None else padding,
    )


def _in_gguf(checkpoint: GgufCheckpoint) -> TaskHeads:
    metadata, tensors = checkpoint.file.metadata, checkpoint.file.tensors
    keys = metadata.below(metadata.text("general.architecture"))
    heads = TaskHeads(decision=files.gguf_form(metadata))
    if keys.get("pooling_type") is None or keys.count("pooling_type", least=0) != _RANK_POOLING:
        if "cls.output.weight" in tensors:
            keys.reject("pooling_type", "that of a reranker, as the file has cls.output.weight")
        return heads
    if keys.texts("classifier.output_labels") != ["yes", "no"]:
        keys.refuse("classifier.output_labels")
    if not (prompt := read_templates(metadata).get("rerank")):
        metadata.reject("tokenizer.chat_template.rerank", "a template")
    return replace(
        heads,
        # The converter drops a head that is not the embedding, and does not say so.
        predicts_tokens=False,
        classes=Classes(("yes", "no"), "softmax"),
        pair_prompt=prompt,
        read_weights=lambda: HeadWeights(
            LinearHead.among(tensors.values(), "cls.output", checkpoint.name)
        ),
    )
