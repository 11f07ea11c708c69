import math

import pytest
from playwright.sync_api import expect

from tests.playground.network import STREAM, TWIN, Network
from tests.playground.support import (
    MARKUP,
    Panel,
    assert_no_markup_got_in,
    assert_shows,
    place_of,
    shown,
    spelled,
)
from tests.support.tiny import VOCAB_SIZE

PROMPT = "Is the sea calm?"
SETTINGS = {"top_k": 4, "top_p": 1, "temperature": 0.5, "max_tokens": 12, "seed": 3}


@pytest.fixture
def sampling(page, url):
    panel = Panel(page, url, "sampling")
    panel.fill(prompt=PROMPT, **SETTINGS)
    return panel


def complete(api, prompt=PROMPT, **changes):
    body = SETTINGS | {"logprobs": 8, "return_token_ids": True} | changes
    return api("/v1/completions", prompt=prompt, **body)["choices"][0]


def start_slowly(page, panel, tokens, **values):
    network = Network(page)
    network.drip()
    panel.start(**values)
    network.allow(tokens)
    network.wait_until_held()
    return network


def test_the_reply_is_streamed_and_is_the_servers(page, sampling, api):
    with page.expect_request(lambda request: '"stream":true' in (request.post_data or "")):
        sampling.run()
    expected = complete(api)
    assert sampling.names == shown(expected["logprobs"]["tokens"])
    expect(sampling.root.locator(".prompt")).to_have_text(PROMPT)
    expect(sampling.summary).to_have_text("12 tokens · seed 3 · cut at max_tokens")


def test_a_token_shows_the_raw_and_shaped_distributions_and_counts(sampling, api):
    sampling.run()
    sampling.field("n").fill("200000")
    expected = complete(api)["logprobs"]
    sampling.select_token(expected["tokens"], 5)
    raw = sorted(expected["top_logprobs"][5].items(), key=lambda item: -item[1])
    total = sum(math.exp(logprob / 0.5) for _, logprob in raw[:4])
    expect(sampling.root.locator("thead")).to_contain_text("In 200,000 draws")
    table = sampling.table()
    for rank, (name, logprob) in enumerate(raw):
        before, after, count = table[spelled(name)]
        assert_shows(before, logprob)
        if rank < 4:
            chance = math.exp(logprob / 0.5) / total
            assert_shows(after, math.log(chance))
            assert int(count.replace(",", "")) / 200_000 == pytest.approx(chance, abs=0.005)
        else:
            assert (after, count) == ("cut", "0")
    assert table["all others"][1:] == ["cut", "0"]
    expect(sampling.root.locator(".chosen th")).to_have_text(
        f"{spelled(expected['tokens'][5])} drawn"
    )
    expect(sampling.why).to_contain_text("After top_k 4 and temperature 0.5")
    expect(sampling.why).to_contain_text("among the 4 tokens left")


def test_picking_an_alternative_continues_from_its_exact_id(sampling, api):
    sampling.run()
    old = complete(api)
    before = old["prompt_token_ids"] + old["token_ids"][:3]
    # A piece of a character: tokenising its name would not give it back.
    name = next(
        name
        for name in old["logprobs"]["top_logprobs"][3]
        if name.startswith("bytes:") and name != old["logprobs"]["tokens"][3]
    )
    sampling.select_token(old["logprobs"]["tokens"], 3)
    sampling.root.get_by_role("button", name=f"Continue from {name}", exact=True).click()
    sampling.wait()

    prompt = sampling.sent()["prompt"]
    assert prompt[:-1] == before
    assert complete(api, prompt, echo=True, max_tokens=0)["logprobs"]["tokens"][-1] == name
    names = [*old["logprobs"]["tokens"][:3], name, *complete(api, prompt)["logprobs"]["tokens"]]
    assert sampling.names == shown(names)
    assert sampling.marked() == [place_of(names, 3)[0]]
    expect(sampling.why).to_contain_text("You picked it.")


def test_a_chat_reply_is_explained_and_can_be_branched(sampling, api):
    sampling.run(chat=True)
    messages = [{"role": "user", "content": PROMPT}]
    reply = api("/v1/chat/completions", messages=messages, logprobs=True, **SETTINGS)
    names = shown([entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]])
    assert sampling.names == names
    sampling.select(2)
    expect(sampling.why).to_contain_text("among the 4 tokens left")
    other = sampling.alternatives.filter(has_not_text="bytes:").first
    picked = other.text_content()
    other.click()
    sampling.wait()
    assert sampling.names[:3] == [*names[:2], picked]
    assert len(sampling.names) > 3


def test_a_blank_seed_is_drawn_and_then_named(sampling, api):
    sampling.run(seed="")
    seed = sampling.sent()["seed"]
    expect(sampling.summary).to_contain_text(f"seed {seed} ")
    assert sampling.names == shown(complete(api, seed=seed)["logprobs"]["tokens"])


def test_stop_keeps_and_explains_what_was_drawn(page, sampling):
    start_slowly(page, sampling, 1)
    expect(sampling.tokens.first).to_be_visible()
    sampling.root.get_by_role("button", name="Stop").click()
    expect(sampling.summary).to_contain_text("stopped")
    expect(sampling.why).to_contain_text("After top_k 4")
    expect(sampling.error).to_be_hidden()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('data: {"error": {"code": "nothing_to_draw", "message": "Nothing."}}\n\n', "Nothing."),
        ('data: {"choices": []}\n\n', "closed before the reply ended"),
    ],
)
def test_a_stream_that_fails_says_so(page, sampling, body, message):
    page.route("**/v1/completions", lambda route: route.fulfill(body=body))
    sampling.run(n="")
    expect(sampling.error).to_contain_text(message)


def test_markup_in_the_prompt_stays_text(page, sampling):
    sampling.run(prompt=MARKUP)
    assert sampling.text.startswith(MARKUP)
    assert sampling.sent()["prompt"] == MARKUP
    assert_no_markup_got_in(page)


def test_a_prompt_that_ends_in_a_space_is_warned_of(sampling):
    sampling.run()
    expect(sampling.warnings).to_have_count(0)
    sampling.run(prompt="The sea ")
    expect(sampling.warnings).to_contain_text("The prompt ends in a space")


def test_a_character_that_streams_in_pieces_ends_as_one_whole(page, url):
    steering = Panel(page, url, "steering")
    network = start_slowly(page, steering, 1, kind="regex", regex="x\u0301🇵🇱")
    for _ in range(4):
        network.allow(1)
        network.wait_until_held()
        steering.select(0)
    network.allow()
    steering.wait()
    assert steering.tokens.all_text_contents() == ["x\u0301", "🇵🇱"]


def test_a_pick_during_the_stream_leaves_the_kept_tokens_explained(page, sampling):
    sampling.run()
    sampling.select(0)
    first = sampling.table()
    start_slowly(page, sampling, 6)
    # The earlier reply stays on show until the next frame.
    expect(sampling.summary).to_have_text("6 tokens · seed 3")
    sampling.select(2)
    expect(sampling.why).to_contain_text("comes when the reply ends")
    sampling.alternatives.filter(has_not_text="bytes:").first.click()
    sampling.wait()
    expect(sampling.root.locator("thead")).to_contain_text("After top_k and temperature")
    expect(sampling.summary).to_contain_text("seed 3 · cut at max_tokens")
    assert sampling.marked() == [2]
    sampling.select(0)
    assert sampling.table() == first


def test_a_refused_pick_keeps_the_reply_and_a_pick_can_be_undone(sampling):
    sampling.run()

    def state():
        return sampling.names, sampling.marked(), sampling.summary.text_content(), sampling.table()

    sampling.select(2)
    states = [state()]
    sampling.fill(max_tokens=9999)
    sampling.alternatives.first.click()
    expect(sampling.error).to_contain_text("context_length_exceeded")
    assert state() == states[0]

    sampling.fill(max_tokens=5)
    for _ in range(2):
        sampling.alternatives.last.click()
        sampling.wait()
        assert state() != states[-1]
        states.append(state())
    expect(sampling.error).to_be_hidden()
    for earlier in states[1], states[0]:
        sampling.button("Undo pick").click()
        assert state() == earlier
    expect(sampling.button("Undo pick")).to_be_hidden()


def test_a_pick_in_a_chat_with_no_length_runs_to_its_end(sampling, api):
    sampling.run(chat=True)
    sampling.select(2)
    sampling.fill(max_tokens="")
    sampling.alternatives.first.click()
    sampling.wait()
    prompt = sampling.sent()["prompt"]
    count = len(complete(api, prompt, max_tokens=513 - len(prompt))["token_ids"])
    assert count > 16
    kept = len(prompt) - len(chat(api)["prompt_token_ids"])
    expect(sampling.summary).to_contain_text(f"{kept + count} tokens")


def chat(api, **changes):
    body = SETTINGS | {"messages": [{"role": "user", "content": PROMPT}]} | changes
    return api("/v1/chat/completions", return_token_ids=True, **body)["choices"][0]


def test_mending_n_clears_its_error_and_the_next_click_counts(page, sampling):
    sampling.run()
    sampling.select(2)
    sampling.field("n").fill("0")
    expect(sampling.error).to_contain_text("No draws were counted")
    expect(sampling.field("n")).to_have_attribute("aria-invalid", "true")
    network = Network(page)
    network.hold('"n":50,')
    sampling.field("n").fill("50")
    expect(sampling.error).to_be_hidden()
    expect(sampling.root.locator("[aria-invalid]")).to_have_count(0)
    expect(sampling.outdated).to_be_empty()
    # The counts arrive while the button is down.
    sampling.alternatives.first.hover()
    page.mouse.down()
    network.allow()
    assert sum(int(cells[-1]) for cells in sampling.table().values()) == 50
    page.mouse.up()
    expect(sampling.why).to_contain_text("You picked it.")


@pytest.mark.usefixtures("own_load")
def test_an_added_token_has_its_figures_and_can_be_picked(sampling, api):
    sampling.run(top_k="", n="")
    everything = complete(api, top_k=0, logprobs=VOCAB_SIZE)["logprobs"]["top_logprobs"][0]
    processed = complete(api, top_k=0, logprobs=VOCAB_SIZE, logprobs_mode="processed")
    name = next(name for name in list(everything)[9:] if name.isalpha())
    sampling.select(0)
    assert name not in sampling.table()
    sampling.add(name)
    before, after = sampling.table()[name]
    assert_shows(before, everything[name])
    assert_shows(after, processed["logprobs"]["top_logprobs"][0][name])
    sampling.button(f"Continue from {name}").click()
    sampling.wait()
    assert sampling.sent()["prompt"][-1:] == api("/tokenize", prompt=name)["tokens"]
    assert sampling.names[0] == name

    sampling.add("<|im_end|>")
    sampling.button("Continue from <|im_end|>").click()
    expect(sampling.summary).to_contain_text("1 token · seed 3 · ended by your pick")
    expect(sampling.root.locator(".token.end")).to_be_visible()
    assert sampling.text == PROMPT


def test_the_box_follows_the_stream_until_the_reader_scrolls_back(page, url):
    steering = Panel(page, url, "steering")
    box = steering.root.locator(".passage")

    def below():
        return box.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight")

    def allow(tokens):
        network.allow(tokens)
        network.wait_until_held()
        page.evaluate("() => new Promise(requestAnimationFrame)")

    page.set_viewport_size({"width": 320, "height": 400})
    network = start_slowly(page, steering, 1, prompt="sea\n" * 30, kind="regex", regex="(1\n){32}")
    allow(20)
    assert box.evaluate("box => box.scrollTop") > 0
    assert below() < 2
    box.evaluate("box => { box.scrollTop = 0; }")
    allow(20)
    assert box.evaluate("box => box.scrollTop") == 0
    box.evaluate("box => { box.scrollTop = box.scrollHeight; }")
    network.allow()
    steering.wait()
    assert below() < 2


def test_missing_figures_are_accounted_for_and_can_be_asked_for_again(page, sampling, api):
    network = Network(page)
    network.refuse(TWIN, 429, code="queue_full", message="Too much at once.")
    sampling.run()
    expect(sampling.summary).to_have_text("12 tokens · seed 3 · cut at max_tokens")
    expect(sampling.gaps).to_contain_text("is missing. Too much at once.")
    sampling.button("Try again").click()
    expect(sampling.why).to_contain_text("among the 4 tokens left")
    expect(sampling.gaps).to_be_empty()

    network.change(TWIN, {'"tokens":[': '"tokens":["other",'})
    sampling.run()
    expect(sampling.gaps).to_contain_text("the server drew other tokens")


def test_an_engine_that_has_no_ids_still_samples(page, sampling, api):
    Network(page).refuse(STREAM, 501, code="unsupported", message="No.", param="return_token_ids")
    sampling.run()
    assert sampling.names == shown(complete(api)["logprobs"]["tokens"])
    expect(sampling.alternatives).to_have_count(0)
