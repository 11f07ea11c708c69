"""Agreement with the GPT-2 surprisals of the SAP benchmark. See docs/chats.md.

python -m benchmarks.reading FILE...
"""

import sys

import pandas as pd

import logitd


def main() -> None:
    words = pd.concat(map(pd.read_csv, sys.argv[1:]), ignore_index=True)
    sentences, published = (words["word_pos"] == 0).cumsum(), words["sum_surprisal"]
    with logitd.load("openai-community/gpt2") as lm:
        # Its authors put a space before each sentence.
        spaced = lm.score(words["word"], group=sentences, context=" ").to_pandas("word")
        plain = lm.score(words["word"], group=sentences).to_pandas("word")
    print(f"{len(words):,} words of {sentences.max():,} sentences")
    found = {
        "logprob, with that space": spaced["logprob"],
        "logprob": plain["logprob"],
        "corrected_logprob": plain["corrected_logprob"],
    }
    for name, logprobs in found.items():
        gap, r = (published + logprobs).abs(), published.corr(-logprobs)
        print(f"{name}: r {r:.4f}, median gap {gap.median():.2g}, largest {gap.max():.2g}")


if __name__ == "__main__":
    main()
