"""The conformance suite's tiny models, as transformers builds them, and their pinned hashes."""

from typing import NamedTuple

from logitd._check.families import CONFIGS
from tests.support.families import fix_weights, write_family


class Case(NamedTuple):
    model_type: str
    config: dict
    pinned: str
    """The hash in float32."""

    def write(self, folder, **overrides):
        return fix_weights(write_family(folder, self.model_type, **self.config | overrides))


# Of what each scores and samples in float32, int16 and int8. Read docs/kernels.md before a change.
PINNED = {
    "deepseek-v3": ("d1d26facddb7", "731f36afaa70", "ff18b0bd2348"),
    "gemma2": ("05a04dc65675", "59686404d8d9", "2e39d4b888aa"),
    "gemma3": ("77d68c0dd547", "7cb63a818706", "73c0ca01d232"),
    "gemma4": ("91250339b01a", "3b037e0135d4", "032f956e414c"),
    "gemma4-moe": ("6a47ac8c6267", "c8b31b85d01f", "053e8f29f2fd"),
    "gemma4-unified": ("7a250ba9bdd5", "d5b01f776b25", "34af92480de7"),
    "glm4-moe": ("7d5699df31a0", "1acebcee566a", "82a4a2c267c1"),
    "glm4-moe-lite": ("bfa550fdece7", "781a8a478c8d", "f7b97e1f4887"),
    "gpt2": ("34edfaae218a", "d8b02bf6584a", "d7a47c402e31"),
    "gpt-oss": ("0cb7183c2c93", "d621e523f405", "161f5efb90e6"),
    "granite": ("9a338e70b295", "0459da772d8e", "75a16f089f81"),
    "granite-moe": ("dc6b81713459", "eaf78e88dab7", "3c6c0530622c"),
    "granite4": ("d2f63e0e2e10", "8594e384ae5b", "32d29ee64313"),
    "lfm2": ("f93c196760f6", "cd05ea82a3e3", "5b51c95c38fc"),
    "lfm2-moe": ("6fbde8cc1801", "3a255f0c1233", "af42f43c6fb7"),
    "lfm3": ("942bfba39c05", "6952f1117a41", "198c26c8897b"),
    "llama": ("b8d5619d61cb", "4b03f1b2b02e", "2ef166e208de"),
    "ministral3": ("a332ff6a427d", "56cbaca72c2d", "2d3c33c718c0"),
    "mistral": ("39ce814385f7", "60227cbe8ecf", "90ed91b4a1c5"),
    "mixtral": ("3325db4d07f4", "44c4495a3fef", "e282606553cf"),
    "nemotron-h": ("497e2e999688", "92f729b62b72", "a3930e25a8e4"),
    "neox": ("0c1c09f6e954", "5e392747ffca", "59076bd8460f"),
    "olmo-hybrid": ("6573e2699e7d", "5866576cf0dd", "b624e1a077ad"),
    "olmo2": ("ace92b453a4c", "ce8f91798075", "365184b05526"),
    "olmo3": ("9a95fcb4538a", "4fe09c6fd96e", "8362da5e960b"),
    "phi3": ("7a34f376f779", "7041d7d47a6f", "a42a1fdbe17a"),
    "phi4-mini": ("548f9f18d094", "c8433fcea5e3", "5559fd6d7e53"),
    "qwen2": ("9e11f63273b6", "0c4a237ff655", "bd02f9513315"),
    "qwen3": ("38704d2ebabd", "c6473d7a6c78", "0cd2077d1e47"),
    "qwen3-moe": ("edfd2c0d5c33", "08a1955df5bf", "816859dbbf75"),
    "qwen3-next": ("775b15dabbf6", "5d945fadcde9", "36a963a7785b"),
    "qwen3.5": ("a924746468e2", "e94ce5df3271", "7f81dd514cf6"),
    "qwen3.5-moe": ("9d708e584c93", "39d48ef74578", "1aff17eb37c4"),
    "qwen4": ("5120693c0a80", "9174116102c0", "e621977c3841"),
    "qwen4-exp": ("e12dfcdecf29", "4e298ec22218", "ec141b00229a"),
    "qwen4-moe": ("5fcb9dacba9d", "94a953a926f9", "75290d5aaeca"),
    "smollm3": ("951b4cbf5074", "cbf9ca6b62f8", "569843378cde"),
}
CASES = {name: Case(*each, PINNED[name][0]) for name, each in CONFIGS.items()}
