import json
import math

import pytest
from playwright.sync_api import expect

from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, assert_shows, spelled

PROMPT = "Is the sea calm?"
SETTINGS = {"top_k": 4, "top_p": 1, "temperature": 0.5, "max_tokens": 12, "seed": 3}


@pytest.fixture
def sampling(page, url):
    panel = Panel(page, url, "sampling")
    panel.run(prompt=PROMPT, **SETTINGS)
    return panel


def complete(api, prompt=PROMPT, **changes):
    body = SETTINGS | {"logprobs": 8, "return_token_ids": True} | changes
    return api("/v1/completions", prompt=prompt, **body)["choices"][0]


def test_the_reply_is_streamed_and_is_the_servers(page, sampling, api):
    with page.expect_request(lambda request: '"stream":true' in (request.post_data or "")):
        sampling.run()
    expected = complete(api)
    assert sampling.names == list(map(spelled, expected["logprobs"]["tokens"]))
    expect(sampling.root.locator(".prompt")).to_have_text(PROMPT)
    expect(sampling.summary).to_have_text("12 tokens · seed 3 · cut at max_tokens")


def test_a_token_shows_the_raw_and_shaped_distributions_and_counts(sampling, api):
    sampling.field("n").fill("200000")
    sampling.select(5)
    expected = complete(api)["logprobs"]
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
    old = complete(api)
    before = old["prompt_token_ids"] + old["token_ids"][:3]
    # A piece of a character: tokenising its name would not give it back.
    name = next(
        name
        for name in old["logprobs"]["top_logprobs"][3]
        if name.startswith("bytes:") and name != old["logprobs"]["tokens"][3]
    )
    sampling.select(3)
    sampling.root.get_by_role("button", name=f"Continue from {name}", exact=True).click()
    sampling.wait()

    prompt = json.loads(sampling.copy("replay line"))["completion"]["prompt"]
    assert prompt[:-1] == before
    assert complete(api, prompt, echo=True, max_tokens=0)["logprobs"]["tokens"][-1] == name
    names = [*old["logprobs"]["tokens"][:3], name, *complete(api, prompt)["logprobs"]["tokens"]]
    assert sampling.names == list(map(spelled, names))
    assert sampling.marked() == [3]
    expect(sampling.why).to_contain_text("You picked it.")


def test_a_chat_reply_is_explained_and_can_be_branched(sampling, api):
    sampling.run(chat=True)
    messages = [{"role": "user", "content": PROMPT}]
    reply = api("/v1/chat/completions", messages=messages, logprobs=True, **SETTINGS)
    names = [spelled(entry["token"]) for entry in reply["choices"][0]["logprobs"]["content"]]
    assert sampling.names == names
    sampling.select(2)
    expect(sampling.why).to_contain_text("among the 4 tokens left")
    other = sampling.root.locator(".inspector button").first
    picked = other.text_content()
    other.click()
    sampling.wait()
    assert sampling.names[:3] == [*names[:2], picked]
    assert len(sampling.names) > 3


def test_a_blank_seed_is_drawn_and_then_named(sampling, api):
    sampling.run(seed="")
    seed = json.loads(sampling.copy("replay line"))["completion"]["seed"]
    expect(sampling.summary).to_contain_text(f"seed {seed} ")
    assert sampling.names == list(map(spelled, complete(api, seed=seed)["logprobs"]["tokens"]))


def test_stop_keeps_and_explains_what_was_drawn(page, sampling):
    # The tiny model outruns any click, so the page is given a stream that stalls after one event.
    page.evaluate("""() => {
        const original = fetch;
        window.fetch = async (route, options) => {
            const response = await original(route, options);
            if (!options.body.includes('"stream"')) return response;
            const first = (await response.text()).split("\\n\\n")[0] + "\\n\\n";
            return new Response(new ReadableStream({ start(stream) {
                stream.enqueue(new TextEncoder().encode(first));
                options.signal.onabort = () => stream.error(options.signal.reason);
            }}));
        };
    }""")
    sampling.root.locator("[type=submit]").click()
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
    assert json.loads(sampling.copy("replay line"))["completion"]["prompt"] == MARKUP
    assert_no_markup_got_in(page)
