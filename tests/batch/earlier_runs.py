"""The models and commands of the runs in formats/0.2, which release 0.2 made."""

from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import write_llama
from tests.text.variants import update

LABELS = "the,a,of,and,is,in,to,sea,fox,keeper,was,it"
# By output. `chatty` has a BOS that opens a turn, and `llama` needs its BOS in every window.
COMMANDS = {
    "replay.jsonl": ["replay", "requests.jsonl", "--no-timings", "--model", "chatty"],
    "chatty.jsonl": ["perplexity", "corpus.jsonl", "--window", 8, "--model", "chatty"],
    "llama.jsonl": ["perplexity", "corpus.jsonl", "--window", 8, "--model", "llama"],
    "words.csv": ["score", "rows.csv", "--by", "word", "--model", "chatty"],
    "windows.jsonl": ["score", "rows.csv", "--by", "token", "--window", 8, "--model", "llama"],
    "prompt.jsonl": [
        *("classify", "reviews.csv", "--labels", LABELS, "--prompt", "{text} and"),
        *("--model", "chatty"),
    ],
    "question.csv": [
        *("classify", "reviews.csv", "--labels", "sea,fox", "--question", "Which?"),
        *("--model", "chatty"),
    ],
    "kl-chatty.jsonl": ["compare", "corpus.jsonl", "--against", "chatty2", "--model", "chatty"],
    "kl-llama.jsonl": [
        *("compare", "corpus.jsonl", "--against", "llama2", "--window", 8),
        *("--model", "llama"),
    ],
    "typed.jsonl": ["score", "typed.parquet", "--by", "word", "--model", "llama"],
    "padded.tsv": ["score", "padded.csv", "--by", "word", "--model", "llama"],
}
FINISHED = {
    "done.csv": ["score", "few.csv"],
    "graded.jsonl": [
        *("classify", "few.csv", "--labels", "a,the", "--prompt", "{text} and"),
        *("--gold", "gold", "--json"),
    ],
    "kl-done.jsonl": ["compare", "few.csv", "--against", "llama2", "--json"],
}


def write_models(folder):
    for seed, suffix in enumerate(["", "2"]):
        chatty = write_llama(folder / f"chatty{suffix}", seed=seed)
        update(chatty / "tokenizer_config.json", bos_token="<|im_start|>")
        write_llama(
            folder / f"llama{suffix}", seed=seed, write_tokenizer=write_sentencepiece_tokenizer
        )
