"""Runs llama.cpp's converter on tiny models: `converter.py LLAMA_CPP FOLDER...`.

It needs its own version of `gguf`, and so a process of its own.
"""

import copy
import json
import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    # It knows a tokenizer by a hash, and for some families insists on the publisher's.
    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name in "Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Qwen4Exp":
        conversion.get_model_class(f"{name}ForCausalLM").no_mtp = True
    for folder in map(Path, folders):
        # It loads a config through transformers, which drops old keys and renames old kinds of
        # layer, and goes on to read them.
        stored = json.loads((folder / "config.json").read_text())
        settings = stored | conversion.ModelBase.load_hparams(folder, False)
        settings |= {key: stored[key] for key in ["layer_types"] if key in stored}
        if "hybrid_override_pattern" in stored:  # It would give a dense Nemotron experts.
            settings = stored
        name = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        kinds = {"plain": "ALL_F32", "fused": "ALL_F32", "q8": "MOSTLY_Q8_0"}
        if "quantization_config" in stored:  # Only this type keeps FP8 as it is.
            kinds = {"plain": "GUESSED"}
        for stem, kind in kinds.items():
            model = conversion.get_model_class(name)(
                folder,
                gguf.LlamaFileType[kind],
                folder / f"{stem}.gguf",
                hparams=copy.deepcopy(settings),
                fuse_qkv=stem == "fused",
                fuse_gate_up_exps=stem == "fused" and "Qwen3_5" in name,
            )
            writing = getattr(model, "impl", model)
            writing.ftype = gguf.LlamaFileType.ALL_F32 if kind == "GUESSED" else writing.ftype
            writing.set_vocab = writing._set_vocab_gpt2
            model.write()


if __name__ == "__main__":
    main(*sys.argv[1:])
