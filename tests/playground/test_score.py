import json
import math
import re

import pytest
from playwright.sync_api import expect

from tests.playground.network import Network
from tests.playground.support import (
    MARKUP,
    Panel,
    assert_no_markup_got_in,
    assert_reads_left_to_right,
    assert_shows,
    shown,
    spelled,
    summed_bits,
)
from tests.support.tiny import VOCAB_SIZE

TEXT = "The keeper  said “né”\n\n🙂 to the sea"


@pytest.fixture
def scoring(page, url):
    return Panel(page, url, "scoring")


def scores(api, text, logprobs=8):
    """The lists of a completion, less the prefix token."""
    body = {"prompt": text, "add_bos": True, "echo": True, "max_tokens": 0, "logprobs": logprobs}
    lists = api("/v1/completions", **body)["choices"][0]["logprobs"]
    return {name: values[1:] for name, values in lists.items()}


def test_each_token_is_shaded_by_its_surprisal(scoring, api):
    scoring.run(prompt=TEXT)
    expected = scores(api, TEXT)
    assert scoring.text == TEXT
    assert scoring.names == shown(expected["tokens"])
    logprobs = expected["token_logprobs"]
    bits = summed_bits(expected["tokens"], expected["token_logprobs"])
    assert scoring.bits() == pytest.approx(bits, abs=0.006)
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    expect(scoring.summary).to_contain_text(f"perplexity {perplexity:.2f}")


def test_a_token_shows_its_alternatives_likeliest_first(scoring, api):
    scoring.run(prompt=TEXT)
    scoring.tokens.nth(2).click()
    top = scores(api, TEXT)["top_logprobs"][2]
    table = scoring.table()
    ranked = sorted(top, key=top.get, reverse=True)
    assert list(table) == [*map(spelled, ranked), "all others"]
    for name, logprob in top.items():
        assert_shows(table[spelled(name)][0], logprob)
        assert table[spelled(name)][1] == f"{logprob:.3f}"
    assert_shows(table["all others"][0], math.log(1 - sum(map(math.exp, top.values()))))


def test_the_first_token_has_a_score_and_an_empty_text_is_asked_for(scoring, api):
    scoring.run(prompt="a")
    [logprob] = scores(api, "a")["token_logprobs"]
    expect(scoring.summary).to_contain_text(f"1 token scored · logprob {logprob:.2f} nats")
    scoring.run(prompt="<|endoftext|>")
    expect(scoring.summary).to_have_text("No token to score")
    scoring.run(prompt="")
    expect(scoring.error).to_contain_text("Type a text")


@pytest.mark.usefixtures("own_load")
@pytest.mark.parametrize("word", ["مرحبا", "שלום"])
def test_right_to_left_text_reads_that_way_and_leaves_the_figures_in_order(page, scoring, word):
    scoring.run(prompt=f"{word} {word}", by="word")
    first, second = (token.bounding_box()["x"] for token in scoring.tokens.all())
    assert first > second
    scoring.select(0)
    assert_reads_left_to_right(scoring.root.locator(".pieces"), word, " has ", ".", "bits")
    scoring.root.locator(".passage").press("ArrowLeft")
    expect(scoring.tokens.last).to_have_attribute("aria-selected", "true")

    # As in a vocabulary that has such a word.
    Network(page).change("loglikelihood", {'" sea"': f'"{word}"'})
    scoring.add(" sea")
    assert_reads_left_to_right(scoring.root.locator(".add small"), "Added", word, ", at", "%")


def test_a_characters_tokens_are_one_whole_that_opens_into_its_bytes(scoring, api):
    wholes = ["😂", "Ł", "ó", "👩‍👩‍👧", "🇵🇱", "x\u0301", "कि"]
    text = "the " + "1".join(wholes)
    scoring.run(prompt=text)
    expected = scores(api, text)
    names, logprobs = expected["tokens"], expected["token_logprobs"]
    texts = scoring.tokens.all_text_contents()
    assert texts[-13::2] == wholes
    assert scoring.bits() == pytest.approx(summed_bits(names, logprobs), abs=0.006)

    first = names.index(r"bytes:\xf0")
    bits = [-logprob / math.log(2) for logprob in logprobs[first : first + 4]]
    scoring.tokens.nth(texts.index("😂")).click()
    pieces = scoring.root.locator(".pieces")
    expect(pieces).to_contain_text(f"😂 is 4 tokens, {sum(bits):.1f} bits together")
    labels = [f"{name} {value:.1f} bits" for name, value in zip(names[first:], bits, strict=False)]
    expect(pieces.get_by_role("button")).to_have_text(labels)
    pieces.get_by_role("button").nth(2).press("Enter")
    expect(pieces.get_by_role("button", pressed=True)).to_be_focused()
    assert set(scoring.table()) >= set(map(spelled, expected["top_logprobs"][first + 2]))
    assert scoring.table()[names[first + 2]][1] == f"{logprobs[first + 2]:.3f}"


@pytest.mark.usefixtures("own_load")
def test_an_added_token_is_shown_at_each_place_wherever_it_ranks(scoring, api):
    text = "Answer 0 or 1"
    scoring.run(prompt=text)
    tops = scores(api, text, VOCAB_SIZE)["top_logprobs"]
    scoring.select(len(tops) - 1)
    assert "0" not in scoring.table()
    scoring.add("0")
    scoring.add("␣keeper said")
    expect(scoring.root.locator(".add")).to_contain_text("The first is in the table")
    for index in len(tops) - 1, 1:
        scoring.select(index)
        table = scoring.table()
        for name in "0", " keeper":
            assert table[spelled(name)][1] == f"{tops[index][name]:.3f}"
        rest = [value for name, value in tops[index].items() if spelled(name) not in table]
        assert_shows(table["all others"][0], math.log(sum(map(math.exp, rest))))
    scoring.button("Remove ␣keeper").click()
    assert "␣keeper" not in scoring.table()


def test_a_long_text_shows_progress_and_can_be_stopped(page, scoring, api):
    text = "The sea is calm, said the keeper.\n" * 28
    expected = scores(api, text)
    total = len(expected["tokens"])
    assert total > 256
    network = Network(page)
    network.hold(f'"prompt":{json.dumps(text)},"echo"')
    scoring.start(prompt=text)
    network.wait_until_held()
    done = total // 128 * 128
    expect(scoring.summary).to_have_text(f"{done} of {total} tokens")
    progress = scoring.root.get_by_role("progressbar").evaluate("bar => bar.value")
    assert progress == pytest.approx(done / total)
    scoring.button("Stop").click()
    scoring.wait()
    logprob = sum(expected["token_logprobs"][:done])
    expect(scoring.summary).to_contain_text(
        f"after {done} of {total} tokens · logprob {logprob:.2f}"
    )

    scoring.run()
    assert scoring.text == text
    bits = [-value / math.log(2) for value in expected["token_logprobs"]]
    assert scoring.bits() == pytest.approx(bits, abs=0.006)


def test_a_text_that_does_not_fit_is_refused_before_any_is_scored(scoring, requested):
    requested.clear()
    scoring.run(prompt="1" * 600)
    expect(scoring.error).to_contain_text("context_length_exceeded")
    assert sum(request.url.endswith("completions") for request in requested) == 1


def test_no_unseen_space_changes_a_ranking(page, url, api):
    ranking = Panel(page, url, "ranking")

    def rows():
        cells = ranking.root.locator("tbody :is(th, td)").all_text_contents()
        return dict(zip(map(str.strip, cells[1::4]), cells[2::4], strict=True))

    choices = api("/v1/loglikelihood", prompt="It is", continuations=[" calm", " no"])["choices"]
    expected = {choice["text"].strip(): f"{choice['logprob']:.3f}" for choice in choices}
    for prompt, lines, spaced, warnings in [
        ("It is", "calm \n \t\n\n no\u00a0\ncalm", True, ["were left out", "counts once"]),
        ("It is ", "calm\nno", True, []),
        ("It is ", "calm\nno", False, []),
        ("It is", " calm \n no", False, ["were left out"]),
    ]:
        ranking.run(prompt=prompt, continuations=lines, spaced=spaced)
        assert rows() == expected
        expect(ranking.root.locator("tbody tr")).to_have_count(2)
        expect(ranking.warnings).to_have_text(list(map(re.compile, warnings)))

    for prompt, lines in ("It is\n", "calm"), ("It is ", " calm"):
        ranking.run(prompt=prompt, continuations=lines)
        expect(ranking.warnings).to_contain_text("The prompt ends in whitespace")
    expect(ranking.root.locator("tbody .space")).to_have_count(2)
    ranking.run(continuations=" \n")
    expect(ranking.field("continuations")).to_have_attribute("aria-invalid", "true")


@pytest.mark.parametrize("space", [" ", ""])
def test_continuations_are_ranked(page, url, api, space):
    ranking = Panel(page, url, "ranking")
    lines = ["a billing dispute", "no", "0", "calm"]
    ranking.run(prompt="The answer is", continuations="\n\n".join(lines), spaced=bool(space))
    given = [space + line for line in lines]
    choices = api("/v1/loglikelihood", prompt="The answer is", continuations=given)["choices"]
    choices.sort(key=lambda choice: -choice["logprob"])
    for row, choice in zip(ranking.root.locator("tbody tr").all(), choices, strict=True):
        _, text, logprob, share = row.locator("th, td").all_text_contents()
        assert (text, logprob) == (choice["text"], f"{choice['logprob']:.3f}")
        assert_shows(share, math.log(choice["probability"]))


def test_markup_stays_text(page, url, scoring):
    scoring.run(prompt=f"<b>a</b>{MARKUP}")
    assert scoring.text == f"<b>a</b>{MARKUP}"
    scoring.tokens.last.click()
    assert MARKUP in scoring.table()
    expect(scoring.why).to_contain_text(MARKUP)

    ranking = Panel(page, url, "ranking")
    ranking.run(continuations=MARKUP)
    expect(ranking.root.locator("tbody th")).to_have_text(MARKUP)
    assert_no_markup_got_in(page)
