"""Small tasks for lm-evaluation-harness in local files, and a way to run them."""

import json

from tests.support.tiny import CORPUS

QUESTIONS = [
    ("Who counted the ships that passed?", ["the keeper", "the court", "the quick brown fox"], 0),
    ("Is the sea calm? ", ["Yes", "no", "Yes, the sea is calm"], 2),
    ("Where did the billing dispute go?", ["to the harbour office", "to the court", "東京 🙂"], 1),
    ("What did he write about?", ["the weather", "the number", "a book"], 0),
]
_ASKED = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "{{options[label]}}"}
_GENERATE = _ASKED | {
    "output_type": "generate_until",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
TASKS = {
    "choice": _ASKED
    | {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{options}}",
        "doc_to_target": "label",
        "fewshot_split": "test",
        "num_fewshot": 2,
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generative": _GENERATE
    | {"generation_kwargs": {"until": ["\n", "er", "s "], "max_gen_toks": 24}},
}


def write_tasks(folder):
    """Each task goes into a .yaml file as JSON, which is valid YAML."""
    documents = [
        {"question": question, "options": options, "label": label, "text": CORPUS[: 9 * 4**number]}
        for number, (question, options, label) in enumerate(QUESTIONS)
    ]
    data = folder / "documents.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    return folder


def evaluate(tasks_folder, model, model_args, tasks=tuple(TASKS), **settings):
    """The responses to each document's requests, by task."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        model=model,
        model_args=model_args,
        tasks=list(tasks),
        task_manager=TaskManager(include_path=str(tasks_folder), include_defaults=False),
        bootstrap_iters=0,
        **settings,
    )
    return {name: [sample["resps"] for sample in results["samples"][name]] for name in tasks}
