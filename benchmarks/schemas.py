"""Counts the real-world JSON Schemas that are accepted, and validates what is generated under them.

python -m benchmarks.schemas --data FOLDER

FOLDER holds schemas.jsonl, with an `id` and a `schema` on each line. The exit status is 1 if a
finished output is invalid, or a refusal names no keyword of its schema.
"""

import argparse
import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema

import logitd

KEYWORDS = [*jsonschema.Draft202012Validator.VALIDATORS, "dependencies"]
IN_FLIGHT = 32


def named_keyword(message: str, schema: object) -> str | None:
    """The first keyword that a refusal names and the schema uses."""
    words = re.findall(r"`([\w$]+)`", message) + re.findall(r"[\w$]+", message)
    return next((w for w in words if w in KEYWORDS and f'"{w}"' in json.dumps(schema)), None)


def try_schema(lm: logitd.LanguageModel, case: dict, max_tokens: int) -> str:
    """What became of one schema."""
    schema = case["schema"]
    request = f"Write a short example of JSON that fits this schema:\n{json.dumps(schema)[:300]}"
    try:
        reply = lm.chat(
            messages=[{"role": "user", "content": request}],
            json_schema=schema,
            max_tokens=max_tokens,
            temperature=0.7,
            seed=0,
        )
    except logitd.RequestError as error:
        if keyword := named_keyword(error.message, schema):
            return f"refused for {keyword}"
        print(f"{case['id']}: {error.message}", file=sys.stderr)
        return "FAILED without naming a keyword"
    choice = reply.choices[0]
    if choice.finish_reason == "length":
        return "accepted, ran out of tokens"
    validator = jsonschema.validators.validator_for(schema)
    try:
        value = json.loads(choice.message.content)
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"{case['id']}: {choice.message.content!r}: {error}", file=sys.stderr)
        return "FAILED to validate"
    return "accepted, finished and valid"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    lines = (args.data / "schemas.jsonl").read_text(encoding="utf-8").split("\n")
    cases = [json.loads(line) for line in lines if line.strip()]
    with logitd.load(args.model, cache_memory="1GB") as lm, ThreadPoolExecutor(IN_FLIGHT) as pool:
        outcomes = Counter(pool.map(lambda case: try_schema(lm, case, args.max_tokens), cases))
    print(f"{len(cases):5} schemas")
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:5} {outcome}")
    return any(outcome.startswith("FAILED") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
