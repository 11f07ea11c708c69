"""Why a 0-or-1 question gets both answers, and two ways to get a firm one."""

import math

import logitd

SAMPLES = 1_000_000
question = [
    {"role": "user", "content": "Is the sea salty? Answer 1 for yes or 0 for no."},
    {"role": "assistant", "content": "Answer: "},
]

with logitd.load(cache_memory="128MB", max_context=512) as lm:
    ask = {"messages": question, "max_tokens": 1, "n": SAMPLES, "aggregate": True, "seed": 0}

    print(f"{SAMPLES:,} samples. Each answer comes up as often as its logprob says:")
    sampled = lm.chat(**ask, top_logprobs=2)
    for choice in sampled.choices[:2]:
        entry = choice.logprobs.content[0]
        print(
            f"  {entry.token!r}: observed {choice.count / SAMPLES:.4f}, "
            f"exp(logprob) {math.exp(entry.logprob):.4f}"
        )

    print("Every choice reports the same top two, since they all follow the same prompt:")
    tops = {
        tuple((top.token, top.logprob) for top in entry.top_logprobs)
        for choice in sampled.choices
        for entry in choice.logprobs.content
    }
    for top in tops:
        print("  " + ", ".join(f"{token!r}: {logprob:.4f}" for token, logprob in top))

    print("A tiny top_p keeps only the likeliest token:")
    for choice in lm.chat(**ask, top_p=1e-9).choices:
        print(f"  {choice.message.content!r}: {choice.count:,} times")

    print("loglikelihood gives the exact odds without sampling:")
    for choice in lm.loglikelihood(messages=question, continuations=["0", "1"]).choices:
        print(f"  {choice.text!r}: probability {choice.probability:.4f}")
