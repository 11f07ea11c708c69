"""Word surprisal against `wordsprobability`, which the correction's authors wrote."""

import numpy as np
import pytest

from tests.serving.helpers import load
from tests.support.reference import GPT2

SENTENCES = [
    "The horse raced past the barn fell.",
    "A naïve café owner, José, smiled 🙂 and left",
    'She said: "It\'s unbelievably well-known!"',
]


@pytest.mark.slow
def test_only_the_sets_of_tokens_differ_from_wordsprobability(monkeypatch):
    main = pytest.importorskip("wordsprobability.main")
    from wordsprobability.models.bow_lm import EnglishGpt2Small

    monkeypatch.setattr(EnglishGpt2Small, "model_name", GPT2)
    model = EnglishGpt2Small()
    monkeypatch.setattr(main, "get_model", lambda name: model)

    def theirs():
        words = main.get_surprisal_per_word("\n".join(SENTENCES), "gpt2-small", True)
        return words.drop(columns="word").astype(float)

    with load(GPT2, cache_memory="128MB") as lm:
        ours = lm.score(SENTENCES).to_pandas(by="word")
        spaced = [data.decode(errors="replace")[:1].isspace() for data in lm.vocabulary]

    published = theirs()
    np.testing.assert_allclose(-ours["logprob"], published["surprisal_buggy"], atol=1e-3)
    gaps = np.abs(ours["corrected_logprob"] + published["surprisal"].to_numpy())
    assert gaps.median() < 0.01
    assert gaps[ours["word"] == "fell."].item() > 0.1

    masks = model.vocab_masks
    masks["bow"][spaced] = 1
    masks["mid"][spaced] = 0
    # It counts end-of-sequence twice before a first word.
    masks["mid"][model.eos_token_id] = 0
    np.testing.assert_allclose(-ours["corrected_logprob"], theirs()["surprisal"], atol=1e-3)
