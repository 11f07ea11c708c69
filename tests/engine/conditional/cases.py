from tests.engine.conditional.brute import ID

LETTERS = {"states": {"a": [ID["a"], ID["ba"]], "b": [ID["b"], ID["ab"]]}}
CASES = {
    "one or eight": {"regex": "0000|1[01]{3}", "max_tokens": 4},
    "forced text": {"regex": r"(ababa|abab\.)", "max_tokens": 5},
    "ends by itself": {"regex": "(ab)+a?", "max_tokens": 4},
    "cut by length": {"regex": r"[ab]+\.", "max_tokens": 3},
    "no grammar": {"max_tokens": 2},
    "stop": {"stop": ["b.", "0"], "max_tokens": 3},
    "stop inside a token": {"regex": "(ab)*a|[ab]{4}", "stop": ["ba"], "max_tokens": 4},
    "stop token": {"regex": r"(ab)+\.?1?", "stop_token_ids": [ID["."], ID["1"]], "max_tokens": 4},
    "lowered": {
        "regex": "[ab]{2,4}",
        "logit_bias": {str(ID["ab"]): -2},
        "frequency_penalty": 0.5,
        "transitions": LETTERS | {"weights": {"a": {"a": None, "b": -1}}},
        "max_tokens": 4,
    },
    "raised": {
        "regex": "[ab]{2,4}",
        "logit_bias": {str(ID["a"]): 2},
        "frequency_penalty": -0.2,
        "transitions": LETTERS | {"weights": {"start": {"b": 1}, "b": {"b": 3}}},
        "max_tokens": 4,
    },
}
