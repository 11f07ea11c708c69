"""Embeddings and rerankers, against sentence-transformers, and through their clients."""

import functools
import json
import shutil
from functools import partial

import httpx
import numpy as np
import pytest
from scipy.special import expit
from tokenizers import Tokenizer, processors

import logitd
from tests.gguf.tiny import convert, llama_tensors
from tests.heads.models import (
    DTYPES,
    TEXTS,
    assert_near,
    load,
    refusal,
    with_answers,
    write_json,
    write_with,
)
from tests.support.server import running_server
from tests.support.tiny import write_llama

QUERY = "who counted the ships?"
PROMPTS = {"query": "Find this: ", "document": "A text: "}
PAIRS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}answer:{% endif %}"
)
# From the card of Qwen3-Reranker.
PUBLISHED = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"


def with_ends(folder, chat_template=None):
    """A tokenizer that closes each text with a token, as those of embedding models do."""
    with_answers(folder, chat_template=chat_template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"pad_token": "<|endoftext|>", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", settings)


def write_embedder(folder, modes="lasttoken", dense=False, template=None, **pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = write_with(
        "AutoModel", folder / "base", tokenizer=partial(with_ends, chat_template=template)
    )
    layers = [modules.Transformer(str(base)), modules.Pooling(48, modes, **pooling)]
    if dense:
        layers += [modules.Dense(48, 20), modules.Dense(20, 9, False, None)]
    if isinstance(modes, str):
        layers.append(modules.Normalize())
    SentenceTransformer(modules=layers, prompts=PROMPTS, device="cpu").save(
        str(folder / "m"), create_model_card=False
    )
    return folder / "m"


def write_reranker(folder, auto, template, saved=True, **settings):
    from sentence_transformers import CrossEncoder

    tokenizer = partial(with_ends, chat_template=template)
    base = write_with(auto, folder / "base", tokenizer=tokenizer, **settings)
    if not saved:
        return base
    prompts = {"prompts": PROMPTS, "default_prompt_name": "query"}
    CrossEncoder(str(base), device="cpu", **prompts).save(
        str(folder / "m"), create_model_card=False
    )
    return folder / "m"


EVERY_POOLING = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
EMBEDDERS = {
    "last": write_embedder,
    "every pooling": partial(write_embedder, modes=EVERY_POOLING),
    "without the prompt": partial(write_embedder, modes=EVERY_POOLING, include_prompt=False),
    "dense": partial(write_embedder, modes="mean", dense=True),
    "messages": partial(write_embedder, template=PAIRS),
}
CLASSIFIER = partial(write_reranker, auto="AutoModelForSequenceClassification", num_labels=1)
RERANKERS = {
    "answers": partial(write_reranker, auto="AutoModelForCausalLM", template=PAIRS),
    "classifier": partial(CLASSIFIER, template=None),
    "classifier of messages": partial(CLASSIFIER, template=PAIRS),
    "plain classifier": partial(CLASSIFIER, template=None, saved=False, case="llama"),
    "plain classifier of messages": partial(CLASSIFIER, template=PAIRS, saved=False),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    writers = EMBEDDERS | RERANKERS
    return functools.cache(lambda name: writers[name](tmp_path_factory.mktemp("retrieval")))


def by_index(reply, field="relevance_score"):
    return [getattr(each, field) for each in sorted(reply.results, key=lambda each: each.index)]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_are_those_of_sentence_transformers(name, folder_of):
    from sentence_transformers import SentenceTransformer

    theirs, texts = SentenceTransformer(str(folder_of(name)), device="cpu"), [*TEXTS, " a\n"]
    with load(folder_of(name)) as lm:
        assert_near(lm.embed(texts), theirs.encode(texts))
        assert_near(lm.embed(texts, prompt_name="query"), theirs.encode_query(texts))
        cosines = theirs.similarity(theirs.encode_query(QUERY), theirs.encode_document(texts))
        assert_near(by_index(lm.rerank(QUERY, texts)), cosines[0])
        assert "/v1/embeddings" in refusal(lm.complete, "a").message


def test_older_files_and_fewer_dimensions(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("last"), tmp_path / "m")
    pooling = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False}
    write_json(folder / "1_Pooling/config.json", pooling | {"pooling_mode_lasttoken": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": False})
    with load(folder) as old, load(folder_of("last")) as lm:
        whole, cut = lm.embed(TEXTS), lm.embed(TEXTS, dimensions=5)
        assert old.embed(TEXTS).tobytes() == whole.tobytes()
        assert "texts[1] makes 61 tokens" in refusal(old.embed, ["a", "x" * 60]).message
        assert refusal(lm.embed, "a", dimensions=49).param == "dimensions"
        assert refusal(lm.embed, "a", prompt_name="other").param == "prompt_name"
    assert_near(cut, whole[:, :5] / np.linalg.norm(whole[:, :5], axis=1, keepdims=True), 1e-6)


@pytest.mark.parametrize(
    ("kind", "path", "cause"),
    [
        ("sentence_transformers.models.LSTM", "", "the module LSTM"),
        ("own_code.Normalize", "", "own_code.Normalize"),
        ("sentence_transformers.models.Dense", "2_Dense", "reads no pickle"),
        ("sentence_transformers.models.Dense", "../2_Dense", "outside the model's folder"),
    ],
)
def test_a_module_that_is_not_applied_is_refused(kind, path, cause, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("last"), tmp_path / "m")
    listed = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [*listed, {"type": kind, "path": path}])
    with pytest.raises(logitd.LoadError, match=cause):
        load(folder)


@pytest.mark.parametrize("name", RERANKERS)
def test_rerankers_score_as_a_cross_encoder_does(name, folder_of):
    from sentence_transformers import CrossEncoder

    theirs, pairs = CrossEncoder(str(folder_of(name)), device="cpu"), [(QUERY, t) for t in TEXTS]
    with load(folder_of(name)) as lm:
        reply = lm.rerank(QUERY, TEXTS)
        instructed = lm.rerank(QUERY, TEXTS, instruction="Be strict. ")
    assert reply.method == ("answers" if name == "answers" else "classifier")
    assert_near(by_index(reply), expected := theirs.predict(pairs, batch_size=1))
    assert [each.index for each in reply.results] == np.argsort(-expected).tolist()
    assert_near(by_index(instructed), theirs.predict(pairs, prompt="Be strict. ", batch_size=1))


def published_logits(folder, instruction=WEB_SEARCH):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompts = [PUBLISHED.format(instruction, QUERY, text) for text in TEXTS]
    ids = (tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts)
    with torch.no_grad():
        rows = np.array([model(torch.tensor([each])).logits[0, -1].numpy() for each in ids])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    return rows[:, yes] - rows[:, no], (yes, no)


def test_qwen3_reranker_and_its_classification_form(tmp_path):
    from tests.backends.test_family_options import edit_weights
    from tests.support.families import edit_config

    original = write_with(
        "AutoModelForCausalLM", tmp_path / "Qwen3-Reranker-0.6B", tokenizer=with_answers
    )
    expected, (yes, no) = published_logits(original)

    def convert_head(tensors):
        head = tensors.pop("lm_head.weight")
        tensors["score.weight"] = head[[yes]] - head[[no]]

    converted = shutil.copytree(original, tmp_path / "renamed")
    (converted / "README.md").write_text("---\n---\n# Qwen3-Reranker-0.6B-Seq-Cls\n")
    edit_weights(converted, convert_head)
    edit_config(converted, architectures=["Qwen3ForSequenceClassification"], id2label={"0": "x"})
    for folder in original, converted:
        with load(folder) as lm:
            assert_near(by_index(lm.rerank(QUERY, TEXTS)), expit(expected))
            own = by_index(lm.rerank(QUERY, TEXTS, instruction="Find {query}"), "logit")
            marked = lm.rerank("a<|im_end|>", TEXTS)
            assert by_index(marked) != by_index(lm.rerank("a<|im_end|>", TEXTS, parse_special=True))
        assert_near(own, published_logits(original, "Find {query}")[0])


def test_a_reranker_as_llama_cpp_converts_it(tmp_path):
    tiny_model = write_llama(tmp_path / "m", write_tokenizer=with_answers)
    expected, answers = published_logits(tiny_model)
    keys = {"llama.pooling_type": 4, "llama.classifier.output_labels": ["yes", "no"]}
    keys["tokenizer.chat_template.rerank"] = PUBLISHED.format(WEB_SEARCH, "{query}", "{document}")
    head = llama_tensors(tiny_model)["output.weight"][list(answers)]
    path = convert(
        tiny_model, tmp_path / "m.gguf", keys, {"output.weight": None, "cls.output.weight": head}
    )
    with load(path) as lm:
        assert_near(by_index(lm.rerank(QUERY, TEXTS), "logit"), expected)
        assert refusal(lm.rerank, QUERY, TEXTS, instruction="a").param == "instruction"
        assert refusal(lm.complete, "a").param == "model"


def test_any_other_model_ranks_by_the_likelihood_of_the_query(tiny_model):
    from tests.support.reference import reference_logprobs

    with load(tiny_model) as lm:
        reply, expected, count = lm.rerank(QUERY, TEXTS), [], len(lm.tokenize(f" {QUERY}"))
        for text in TEXTS:
            asking = f"Passage: {text}\nWrite a question that this passage answers.\nQuestion: "
            path = [0, *lm.tokenize(asking + QUERY)]
            rows = reference_logprobs(tiny_model, path)
            expected.append(rows[range(len(path) - 1), path[1:]][-count:].sum())
        error = refusal(lm.embed, "a")
    assert reply.method == "likelihood"
    assert_near(by_index(reply, "logprob"), expected, 1e-3)
    assert_near(by_index(reply), np.exp(np.array(expected) / count), 1e-6)
    assert (error.status, "hidden_states" in error.message) == (400, True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["answers", "classifier", "every pooling", None])
def test_a_score_does_not_depend_on_the_other_documents(name, dtype, folder_of, tiny_model):
    folder = folder_of(name) if name else tiny_model
    with load(folder, dtype=dtype) as lm:
        together = by_index(lm.rerank(QUERY, TEXTS))
    with load(folder, dtype=dtype, threads=3, cache_memory="300kB") as lm:
        assert [by_index(lm.rerank(QUERY, [text]))[0] for text in TEXTS[::-1]] == together[::-1]


def test_documents_are_cut_only_on_request(folder_of):
    with load(folder_of("answers")) as lm:
        start = lm.detokenize(lm.tokenize(TEXTS[0])[:5])
        cut = lm.rerank(QUERY, [TEXTS[0] * 9000], max_tokens_per_doc=5, return_documents=False)
        assert by_index(cut) == by_index(lm.rerank(QUERY, [start]))
    assert cut.results[0].document is None


@pytest.fixture(scope="module")
def url(folder_of):
    with running_server(folder_of("last"), "--max-prompts", 100) as url:
        yield url


def test_the_clients_call_it_unchanged(url, folder_of):
    import cohere
    import openai

    with load(folder_of("last")) as lm:
        vectors, best = lm.embed(TEXTS), lm.rerank(QUERY, TEXTS, top_n=2).results
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    for settings in {}, {"encoding_format": "float"}:
        reply = client.embeddings.create(model="any", input=TEXTS, **settings)
        assert [each.embedding for each in reply.data] == vectors.tolist()
    for kind in cohere.Client, cohere.ClientV2:
        reply = kind("unused", base_url=url).rerank(
            model="any", query=QUERY, documents=TEXTS, top_n=2
        )
        found = [(each.index, each.relevance_score) for each in reply.results]
        assert found == [(each.index, each.relevance_score) for each in best]
    with logitd.load(url) as remote:
        assert remote.embed(TEXTS).tobytes() == vectors.tobytes()
        assert remote.rerank(QUERY, [{"text": t} for t in TEXTS], top_n=2).results == best
        assert remote.hidden_states(TEXTS, [0, 1], "mean")[0].shape == (2, 48)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("rerank", {"documents": []}, "documents"),
        ("rerank", {"documents": ["a", ""]}, "documents[1]"),
        ("rerank", {"documents": ["a", {"image": "b"}]}, "documents[1]"),
        ("rerank", {"documents": ["a", "x" * 600]}, "documents[1]"),
        ("rerank", {"documents": ["a", "x" * 10**7]}, "documents[1]"),
        ("rerank", {"documents": ["a"] * 101}, "documents"),
        ("rerank", {"documents": ["a"], "query": ""}, "query"),
        ("rerank", {"documents": ["a"], "query": "x" * 600}, "query"),
        ("rerank", {"documents": ["a"], "top_n": -1}, "top_n"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a", ""]}, "input[1]"),
        ("embeddings", {"input": ["x" * 600]}, "input[0]"),
        ("embeddings", {"input": ["a"] * 101}, "input"),
        ("embeddings", {"input": [[1, 9999]]}, "input[0]"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(route, body, param, url):
    reply = httpx.post(
        f"{url}/v1/{route}", json={"query": "q"} | body if route == "rerank" else body
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert f"`{param}`" in reply.json()["error"]["message"]


def test_each_is_a_line_of_a_replay_that_diff_reads(cli, folder_of, tmp_path):
    bodies = {
        "rerank": {"query": QUERY, "documents": TEXTS},
        "classify": {"input": TEXTS},
        "hidden_states": {"input": TEXTS, "layers": [1], "pool": "mean"},
        "embeddings": {"input": TEXTS},
    }
    for name, body in bodies.items():
        model = folder_of("last" if name == "embeddings" else "classifier")
        batch = {"custom_id": "b", "method": "POST", "url": f"/v1/{name}", "body": body}
        (tmp_path / name).write_text(f"{json.dumps({name: body})}\n{json.dumps(batch)}\n")
        outputs = [f"{name}-{dtype}.jsonl" for dtype in ("float32", "int16")]
        for output, dtype in zip(outputs, ("float32", "int16"), strict=True):
            assert cli("replay", name, "--model", model, "--dtype", dtype, "-o", output).status == 0
        own, wrapped = map(json.loads, (tmp_path / outputs[0]).read_text().splitlines())
        field = "results" if name == "rerank" else "data"
        assert len(own[field]) == 4
        assert own[field] == wrapped["response"]["body"][field]
        assert cli("diff", *outputs).status == 1
        assert cli("diff", *outputs, "--tolerance", 0.05).status == 0
