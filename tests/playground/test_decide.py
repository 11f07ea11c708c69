import json
import math

import pytest
from playwright.sync_api import expect

from tests.playground.network import Network
from tests.playground.support import (
    MARKUP,
    Panel,
    assert_no_markup_got_in,
    assert_reads_left_to_right,
    assert_shows,
)

ROUTE = "v1/decisions"


@pytest.fixture
def deciding(page, url):
    return Panel(page, url, "deciding")


def question(index, **fields):
    return {f"questions[{index}].{name}": value for name, value in fields.items()}


def cards(panel):
    """The rows and the notes of each, as dictionaries."""
    return panel.root.locator(".answer").evaluate_all("""all => all.map(card =>
        ["th", "dt"].map(head => Object.fromEntries([...card.querySelectorAll(head)].map(
            node => [node.textContent, node.nextElementSibling.textContent]))))""")


def answer_with(page, answer):
    Network(page).change(ROUTE, {'"usage"': f'"answers":{json.dumps([answer])},"usage"'})


def level_answer(labels, probabilities, **more):
    levels = [{"label": a, "probability": p} for a, p in zip(labels, probabilities, strict=True)]
    score = sum(place * probability for place, probability in enumerate(probabilities))
    return {"type": "score", "score": score, "probabilities": levels, "coverage": 0.9, **more}


def titles(panel):
    return panel.root.locator(".answer h3:visible")


def test_each_option_has_the_servers_probability(page, deciding, api):
    options = ["sea", MARKUP, "né 🙂"]
    deciding.run(
        input="The sea is calm.",
        **question(0, instructions=MARKUP),
        **question(1, instructions="How calm?", options=f"low\n\n {MARKUP} \n"),
        **question(2, instructions="What?", options="\n".join(options)),
    )
    levels, choices = [{"label": "low"}, {"label": MARKUP}], [{"value": it} for it in options]
    questions = [
        {"type": "predicate", "instructions": MARKUP},
        {"type": "score", "instructions": "How calm?", "levels": levels},
        {"type": "choice", "instructions": "What?", "choices": choices},
    ]
    body = {"input": "The sea is calm.", "questions": questions}
    predicate, score, choice = api(ROUTE, **body)["answers"]
    expected = [
        {"Yes": predicate["probability"], "No": 1 - predicate["probability"]},
        {it["label"]: it["probability"] for it in score["probabilities"]},
        {it["value"]: it["probability"] for it in choice["probabilities"]},
    ]
    figures = []
    for (rows, notes), probabilities in zip(cards(deciding), expected, strict=True):
        assert list(rows) == list(probabilities)
        for name, probability in probabilities.items():
            assert_shows(rows[name], math.log(probability))
        figures.append(dict(note.split(" ") for note in notes))
    for shown, answer in zip(figures, (predicate, score, choice), strict=True):
        assert_shows(shown["Coverage"], math.log(answer["coverage"]))
    assert_shows(figures[2]["Spread"], math.log(choice["spread"]))
    expect(titles(deciding)).to_have_text([MARKUP, "How calm?", "What?"])
    assert_no_markup_got_in(page)

    assert json.loads(deciding.copy("replay line")) == {"decision": body}
    assert f"/{ROUTE}'" in deciding.copy("curl")


@pytest.mark.parametrize(
    ("first", "coverage", "spread", "orderings", "words"),
    [
        (0.9, 0.95, 0.01, "", ["positive", "any listed answer", "very little"]),
        (0.51, 0.1, 0.4, "", ["No verdict", "say something else", "a lot"]),
        (0.51, 0.95, 0.1, "", ["Too close to call", "any listed answer", "somewhat"]),
        (0.1, 0.95, 0, 1, ["negative", "any listed answer", "in one order"]),
    ],
)
def test_the_figures_are_put_in_words(page, deciding, first, coverage, spread, orderings, words):
    shares = [
        {"value": "positive", "probability": first},
        {"value": "negative", "probability": 1 - first},
    ]
    answer = {"type": "choice", "probabilities": shares, "coverage": coverage, "spread": spread}
    answer_with(page, answer)
    deciding.run(orderings=orderings)
    expect(deciding.root.locator(".asked p, .doubt, dd")).to_contain_text(words)


@pytest.mark.parametrize(
    ("labels", "average", "words"),
    [
        ("1|2|3|4|5", "3.50", "from 1 to 5"),
        ("0|10|20|50|100", "47.50", "from 0 to 100"),
        ("−2|-1|0|+1|2.4", "0.60", "from −2 to 2.4"),
        ("1 star|2 stars|3 stars|4 stars|5 stars", "3.50", "from 1 star to 5 stars"),
        ("5|4|3|2|1", "2.50", "from 5 to 1"),
        ("awful|bad|okay|good|great", "", "Nearest to good, on the side of okay"),
        ("0-9|10-19|20-29|30-39|40-49", "", "Nearest to 30-39, on the side of 20-29"),
    ],
)
def test_an_average_is_on_the_users_own_scale(page, deciding, labels, average, words):
    answer_with(page, level_answer(labels.split("|"), [0.125, 0.125, 0.125, 0.375, 0.25]))
    deciding.run()
    [(_, notes)] = cards(deciding)
    assert words in notes[f"Average {average}"]


def test_an_uninformative_answer_has_no_verdict_and_no_average(page, deciding):
    for uninformative in False, True:
        answer_with(page, level_answer(["bad", "good"], [0.1, 0.9], uninformative=uninformative))
        deciding.run()
        expect(deciding.root.locator(".asked p")).to_have_text(
            "No verdict" if uninformative else "good"
        )
    expect(deciding.root.locator(".verdict, .chosen")).to_have_count(0)
    expect(deciding.root).not_to_contain_text("Average")
    expect(deciding.root.locator(".doubt")).to_contain_text("larger chat model")


def test_arabic_levels_keep_their_order(page, deciding):
    answer_with(page, level_answer(["1 سيئ", "2 جيد"], [0.1, 0.9]))
    deciding.run()
    assert_reads_left_to_right(deciding.root.locator("dd").first, "from", "سيئ", "to", "جيد", ".")


@pytest.mark.parametrize("text", ["", " \n"])
def test_with_no_text_it_asks_for_one(deciding, requested, text):
    requested.clear()
    deciding.run(input=text)
    expect(deciding.error).to_contain_text("Type a text")
    expect(deciding.field("input")).to_have_attribute("aria-invalid", "true")
    expect(titles(deciding)).to_have_count(0)
    assert requested == []


@pytest.mark.usefixtures("own_load")
def test_questions_come_and_go_by_keyboard_and_outlast_a_reload(page, deciding):
    example = titles(deciding).all_text_contents()
    assert len(example) == 3
    deciding.button("Remove question 1").press("Enter")
    expect(deciding.field("questions[0].type")).to_be_focused()
    expect(deciding.outdated).to_contain_text("before you edited it")
    deciding.button("Add a question").press("Enter")
    page.keyboard.press("ArrowDown")
    for key in "Tab", "Tab":
        page.keyboard.press(key)
    page.keyboard.type("Which?")
    page.keyboard.press("Tab")
    page.keyboard.type("sea\nsky")
    page.keyboard.press("Control+Enter")
    expect(titles(deciding)).to_have_text([*example[1:], "Which?"])

    deciding.button("Remove question 1").click()
    page.reload()
    expect(titles(deciding)).to_have_text([example[2], "Which?"])
    assert list(cards(deciding)[1][0]) == ["sea", "sky"]
    deciding.button("Remove question 2").click()
    expect(deciding.outdated).to_contain_text("before you edited it")
    expect(deciding.button("Remove question 1")).to_be_hidden()
    deciding.button("Example").click()
    expect(titles(deciding)).to_have_text(example)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (question(0, instructions=" "), "Question 1 should not be empty"),
        (question(1, options="low"), "Question 2 should have at least 2"),
        (question(2, options="a\nb\na "), "Question 3 has"),
        pytest.param(question(2, instructions="1" * 600), "Question 3", marks=pytest.mark.slow),
        ({"input": "1" * 600}, "context_length_exceeded"),
        ({"orderings": 0}, "orderings"),
    ],
)
def test_an_error_is_shown_at_its_field(deciding, values, message):
    deciding.run(**values)
    [name] = values
    expect(deciding.error).to_contain_text(message)
    expect(deciding.root.locator("[aria-invalid=true]")).to_have_attribute("name", name)
    faults = deciding.root.locator(".fault:visible")
    expect(faults).to_contain_text([message] if "Question" in message else [])
    deciding.button("Example").click()
    deciding.wait()
    expect(deciding.root.locator("[aria-invalid=true], .fault:visible")).to_have_count(0)


def test_it_can_be_stopped(page, deciding):
    network = Network(page)
    network.hold(ROUTE)
    deciding.start()
    network.wait_until_held()
    deciding.button("Stop").click()
    expect(deciding.root).to_contain_text("Stopped before any result.")


def test_long_words_do_not_overflow_a_narrow_screen(page, deciding):
    page.set_viewport_size({"width": 320, "height": 640})
    deciding.run(**question(1, instructions="w" * 80, options=f"{'w' * 80}\nb"))
    expect(titles(deciding)).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
