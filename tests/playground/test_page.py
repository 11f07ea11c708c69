"""What all views share."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.playground.network import STREAM, Network
from tests.playground.support import ELSEWHERE, MARKUP, VIEWS, Panel, assert_no_markup_got_in, shown
from tests.support.server import running_server

AWKWARD = 'It\'s "$HOME" `id` \\n\nJSON\n né 🙂'
KEY = "open sesame"


def output_of(*command, cwd=None, **variables):
    env = os.environ | {"no_proxy": "*", "LOGITD_THREADS": "1"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.usefixtures("own_load")
def test_each_view_opens_on_an_example_from_the_server_alone(page, url, model, requested):
    for name in VIEWS:
        panel = Panel(page, url, name)
        expect(panel.root.locator("tr.chosen")).to_be_visible()
        expect(panel.error).to_be_hidden()
        expect(page.locator("nav [aria-current]")).to_have_text(VIEWS[name].title())
    expect(page.locator("#model")).to_contain_text(model.name)
    assert [request for request in requested if not request.url.startswith(url + "/")] == []


def test_the_servers_error_is_shown_until_it_is_mended(page, url):
    panel = Panel(page, url, "sampling")
    panel.run(top_p=7)
    expect(panel.error).to_contain_text("400")
    expect(panel.error).to_contain_text("top_p")
    expect(panel.field("top_p")).to_have_attribute("aria-invalid", "true")
    panel.run(top_p=0.5)
    expect(panel.error).to_be_hidden()
    expect(panel.root.locator("[aria-invalid]")).to_have_count(0)

    page.route("**/v1/completions", lambda route: route.abort())
    panel.run()
    expect(panel.error).to_contain_text("cannot be reached")


def test_an_unreachable_server_is_asked_again_when_the_tab_is_next_in_focus(page, url):
    panel = Panel(page, url, "sampling")
    page.route("**/v1/completions", lambda route: route.abort())
    panel.run()
    expect(panel.error).to_contain_text("cannot be reached")
    page.unroute_all()
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(panel.error).to_be_hidden()
    expect(panel.root.locator("tr.chosen")).to_be_visible()
    panel.wait()


@pytest.mark.parametrize("name", ["sampling", "steering"])
def test_with_max_tokens_blank_a_reply_may_fill_the_context(page, url, api, name):
    prompt = "1" * 460
    room = api("/tokenize", prompt=prompt)["max_model_len"] + 1 - len(prompt)
    panel = Panel(page, url, name)
    steering = {"kind": "regex", "regex": "[5-8]{40}"} if name == "steering" else {}
    panel.run(prompt=prompt, max_tokens="", **steering)
    assert panel.sent()["max_tokens"] == room > 40
    expect(panel.summary).to_contain_text(
        re.compile("^40 tokens.*finished" if steering else f"^{room}")
    )


def test_copied_requests_run_and_give_what_the_page_shows(page, url, tmp_path):
    lines, replies = [], []
    for name in "scoring", "sampling", "steering":
        panel = Panel(page, url, name)
        panel.run(prompt=AWKWARD)
        by_curl = json.loads(output_of("sh", "-c", panel.copy("curl")))["choices"]
        by_python = json.loads(output_of(sys.executable, "-c", panel.copy("Python")))["choices"]
        assert by_curl == by_python
        prefixes = name == "scoring"
        assert shown(by_curl[0]["logprobs"]["tokens"][prefixes:]) == panel.names
        lines.append(panel.copy("replay line"))
        replies.append(by_curl)
    for name, values in ("ranking", {}), ("sampling", {"chat": True}):
        panel = Panel(page, url, name)
        panel.run(prompt=AWKWARD, **values)
        replies.append(json.loads(output_of("sh", "-c", panel.copy("curl")))["choices"])
        lines.append(panel.copy("replay line"))

    (tmp_path / "requests.jsonl").write_text("".join(lines), encoding="utf-8")
    command = panel.root.locator(".copy .command").inner_text()
    script = f'logitd() {{ "$0" -m logitd "$@" --cache-memory 64MB; }}; {command}'
    results = output_of("sh", "-c", script, sys.executable, cwd=tmp_path)
    assert [json.loads(line)["choices"] for line in results.split("\n")[:-1]] == replies


@pytest.mark.usefixtures("own_load")
def test_without_a_clipboard_the_request_is_selected(page, url):
    panel = Panel(page, url, "scoring")
    page.evaluate("delete Navigator.prototype.clipboard")
    panel.root.get_by_role("button", name="Copy as curl").click()
    expect(panel.root.locator(".copy")).to_contain_text("Selected")
    assert page.evaluate("getSelection().toString()").startswith(f"curl '{url}/v1/completions'")


def answer(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.mark.usefixtures("own_load")
def test_a_key_can_be_given_after_cancel_and_is_stored_only_if_accepted(page, url):
    def guard(route):
        if route.request.headers.get("authorization") == f"Bearer {KEY}":
            return route.continue_()
        return route.fulfill(status=401, json={"error": {"code": "invalid_api_key", "message": ""}})

    def stored():
        return page.evaluate("Object.values(sessionStorage)")

    page.route(re.compile("/v1/|/tokenize"), guard)
    page.goto(f"{url}/#score")
    dialog = page.get_by_role("dialog")
    answer(page, "wrong")
    expect(dialog).to_contain_text("refused that key", use_inner_text=True)
    assert stored() == []
    # A request that fails after Cancel asks again.
    page.add_locator_handler(dialog, lambda: page.keyboard.press("Escape"), no_wait_after=True)
    expect(page.get_by_role("button", name="Enter a key")).to_have_count(2)
    page.remove_locator_handler(dialog)
    page.get_by_role("button", name="Enter a key").first.click()
    answer(page, KEY)
    expect(page.locator("tr.chosen:visible")).to_have_count(2)
    assert stored() == [KEY]

    page.reload()
    panel = Panel(page, url, "scoring")
    expect(panel.error).to_be_hidden()
    for form in "curl", "Python":
        snippet = panel.copy(form)
        assert (KEY in snippet, "LOGITD_API_KEY" in snippet) == (False, True)


@pytest.mark.slow
@pytest.mark.usefixtures("own_load")
def test_the_key_is_asked_for_kept_and_never_copied(page, model):
    with running_server(model, "--api-key", KEY) as url:
        page.goto(url)
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("button", name="Cancel").click()
        expect(page.locator("#sampling .error")).to_contain_text("401")
        page.reload()
        answer(page, "wrong")
        expect(dialog).to_contain_text("refused that key", use_inner_text=True)
        answer(page, KEY)
        expect(page.locator("#sampling tr.chosen")).to_be_visible()

        page.reload()
        panel = Panel(page, url, "scoring")
        expect(dialog).to_be_hidden()
        for form, program in ("curl", "sh"), ("Python", sys.executable):
            snippet = panel.copy(form)
            assert KEY not in snippet
            assert "choices" in json.loads(output_of(program, "-c", snippet, LOGITD_API_KEY=KEY))


@pytest.mark.usefixtures("own_load")
def test_typed_text_outlasts_a_reload_and_back_and_the_result_is_its_own(page, url):
    def assert_is_kept():
        panel.wait()
        expect(panel.field("regex")).to_be_visible()
        expect(panel.field("prompt")).to_have_value("Typed")
        expect(panel.field("chat")).to_be_checked()
        assert panel.text == "yes"
        expect(panel.outdated).to_be_empty()

    panel = Panel(page, url, "steering")
    example = panel.text
    panel.fill(prompt="Typed", chat=True, kind="regex", regex="yes")
    expect(panel.outdated).to_contain_text("before you edited it")
    assert panel.sent()["regex"] == "yes"
    page.reload()
    assert_is_kept()
    page.goto(url + ELSEWHERE)
    page.go_back()
    assert_is_kept()

    panel.button("Example").click()
    panel.wait()
    assert panel.text == example
    expect(panel.field("json_schema")).to_be_visible()


@pytest.mark.usefixtures("own_load")
def test_the_page_follows_the_server_to_another_model(page, url, model, api):
    sampling = Panel(page, url, "sampling")
    before = sampling.names
    fingerprint = api("/v1/completions", prompt="a", max_tokens=0)["system_fingerprint"]
    name = "it's $another model"
    Network(page).change("v1/", {str(model): name, fingerprint: "fp_other"}, lasts=True)
    sampling.alternatives.first.click()
    expect(sampling.error).to_contain_text("model has changed")
    expect(page.locator("#model")).to_have_text(name)
    expect(sampling.outdated).to_contain_text(f"came from {model}")
    assert sampling.names == before

    for expected in str(model), name:
        sampling.copy("replay line")
        command = sampling.root.locator(".copy .command").inner_text()
        assert shlex.split(command) == ["logitd", "replay", "requests.jsonl", "--model", expected]
        sampling.run()
    expect(sampling.outdated).to_be_empty()


@pytest.mark.usefixtures("own_load")
def test_coming_back_to_the_tab_notices_another_model(page, url, model, api):
    with page.expect_response("**/v1/models"):
        panel = Panel(page, url, "sampling")
    fingerprint = api("/v1/completions", prompt="a", max_tokens=0)["system_fingerprint"]
    Network(page).change("v1/models", {str(model): "other", fingerprint: "fp_other"}, lasts=True)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("#model")).to_have_text("other")
    expect(panel.outdated).to_contain_text("model has changed")


def test_warnings_are_shown_as_text_in_every_view(page, url):
    def field(message):
        return f'"warnings":{json.dumps([{"code": "odd", "message": message}])},"choices"'

    for name, match in zip(VIEWS, ['"echo"', "loglikelihood", STREAM, STREAM], strict=True):
        panel = Panel(page, url, name)
        if name == "scoring":
            Panel(page, url, "ranking")
        last = f"data: {{{field('Last.')}:[]}}\n\ndata: [DONE]"
        Network(page).change(match, {'"choices"': field(MARKUP), "data: [DONE]": last})
        panel.run()
        expect(panel.warnings).to_have_text([MARKUP, "Last."] if match == STREAM else [MARKUP])
        assert_no_markup_got_in(page)
    panel.run()
    expect(panel.warnings).to_have_count(0)


def test_a_busy_server_can_be_tried_again(page, url):
    panel = Panel(page, url, "sampling")
    panel.run()
    expected = panel.names
    Network(page).refuse(STREAM, 429, code="queue_full", message="Too much at once.")
    panel.run()
    expect(panel.error).to_contain_text("429 queue_fullToo much at once.")
    panel.button("Try again").click()
    panel.wait()
    assert panel.names == expected
    expect(panel.error).to_be_hidden()


@pytest.mark.usefixtures("own_load")
def test_it_works_by_keyboard(page, url):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}.")

    Panel(page, url, "scoring")
    tab_to("a[href='#sample']")
    page.keyboard.press("Enter")
    panel = Panel(page, url, "sampling")
    tab_to("textarea")
    page.keyboard.press("Control+A")
    page.keyboard.type("The sea")
    page.keyboard.press("Control+Enter")
    panel.wait()
    expect(panel.root.locator(".prompt")).to_have_text("The sea")

    tab_to(".passage")
    last = panel.tokens.count() - 1
    for key, index in ("End", last), ("ArrowRight", last), ("Home", 0), ("ArrowRight", 1):
        page.keyboard.press(key)
        expect(panel.tokens.nth(index)).to_have_attribute("aria-selected", "true")
    tab_to(".inspector button.name")
    panel.table()  # The counts arrive, and the focus must outlast that.
    page.keyboard.press("Enter")
    expect(panel.why).to_contain_text("You picked it.")
    expect(panel.root.locator(".passage")).to_be_focused()


def test_nothing_overflows_a_narrow_screen(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    for name in VIEWS:
        panel = Panel(page, url, name)
        panel.run(prompt="w" * 120)
        panel.copy("curl")
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def luminance(colour):
    linear = [((value / 255 + 0.055) / 1.055) ** 2.4 for value in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("measure", ["surprisal", "entropy"])
def test_every_shade_is_legible_and_has_its_own_underline(page, url, scheme, measure):
    page.emulate_media(color_scheme=scheme)
    scoring = Panel(page, url, "scoring")
    scoring.run(shade=measure)
    samples = scoring.root.locator(".legend .token")
    styles = samples.evaluate_all("""all => all.map(token => {
        const numbers = text => text.match(/[\\d.]+/g).map(Number);
        const { color, backgroundColor, borderBottomWidth } = getComputedStyle(token);
        const card = getComputedStyle(token.closest('.card')).backgroundColor;
        return [color, backgroundColor, card, borderBottomWidth].map(numbers);
    })""")
    for ink, (*shade, alpha), card, _ in styles:
        ground = [
            alpha * over + (1 - alpha) * under for over, under in zip(shade, card, strict=True)
        ]
        dark, light = sorted([luminance(ink), luminance(ground)])
        assert (light + 0.05) / (dark + 0.05) >= 4.5
        assert (luminance(card) < 0.5) == (scheme == "dark")
    widths = [width for *_, [width] in styles]
    assert widths == sorted(set(widths))
