import math

from tokenizers import Tokenizer

from logitd._interface.service import Route

TEXT = "The keeper counted the ships."
CALM = {"type": "predicate", "instructions": "Is the sea calm?"}
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def choice(*values, instructions="Which?", **fields):
    choices = [value if isinstance(value, dict) else {"value": value} for value in values]
    return {"type": "choice", "instructions": instructions, "choices": choices, **fields}


def score(*labels):
    return {"type": "score", "instructions": "How?", "levels": [{"label": x} for x in labels]}


def decide(service, *questions, input=TEXT, **fields):
    body = {"input": input, "questions": list(questions), **fields}
    return service.submit(Route.DECISIONS, body).result()


def answer(service, question, **fields):
    return decide(service, question, **fields)["answers"][0]


def odds(answer):
    return [option["probability"] for option in answer["probabilities"]]


def masses(service, prompt, labels):
    """The probability of each label after a prompt, with each whole text tokenised afresh."""
    tokenizer = Tokenizer.from_file(f"{service.options.model}/tokenizer.json")
    context, *wholes = (
        tokenizer.encode(f"{prompt}Answer:{ending}", add_special_tokens=False).ids
        for ending in ("", *(f" {label}" for label in labels))
    )
    body = {"prompt": context, "continuations": [whole[len(context) :] for whole in wholes]}
    reply = service.submit(Route.LOGLIKELIHOOD, body).result()
    return [math.exp(each["logprob"]) for each in reply["choices"]]
