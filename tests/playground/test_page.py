"""What all views share."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.playground.support import VIEWS, Panel, spelled
from tests.support.server import running_server

AWKWARD = 'It\'s "$HOME" `id` \\n\nJSON\n né 🙂'
KEY = "open sesame"


def output_of(*command, given=None, **variables):
    env = os.environ | {"no_proxy": "*", "LOGITD_THREADS": "1"} | variables
    done = subprocess.run(command, input=given, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_view_opens_on_an_example_from_the_server_alone(page, url, model):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    for name in VIEWS:
        panel = Panel(page, url, name)
        expect(panel.root.locator("tr.chosen")).to_be_visible()
        expect(panel.error).to_be_hidden()
        expect(page.locator("nav [aria-current]")).to_have_text(VIEWS[name].title())
    expect(page.locator("#model")).to_contain_text(model.name)
    assert [address for address in requested if not address.startswith(url + "/")] == []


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


def test_copied_requests_run_and_give_what_the_page_shows(page, url, model):
    lines, shown = [], []
    for name in "scoring", "sampling", "steering":
        panel = Panel(page, url, name)
        panel.run(prompt=AWKWARD)
        by_curl = json.loads(output_of("sh", "-c", panel.copy("curl")))["choices"]
        by_python = json.loads(output_of(sys.executable, "-c", panel.copy("Python")))["choices"]
        assert by_curl == by_python
        assert list(map(spelled, by_curl[0]["logprobs"]["tokens"])) == panel.names
        lines.append(panel.copy("replay line"))
        shown.append(by_curl)
    for name, values in ("ranking", {}), ("sampling", {"chat": True}):
        panel = Panel(page, url, name)
        panel.run(prompt=AWKWARD, **values)
        shown.append(json.loads(output_of("sh", "-c", panel.copy("curl")))["choices"])
        lines.append(panel.copy("replay line"))

    replay = [sys.executable, "-m", "logitd", "replay", "-", "--model", model]
    results = output_of(*replay, "--cache-memory", "64MB", given="".join(lines))
    assert [json.loads(line)["choices"] for line in results.split("\n")[:-1]] == shown


def test_without_a_clipboard_the_request_is_selected(page, url):
    page.add_init_script("delete Navigator.prototype.clipboard")
    panel = Panel(page, url, "scoring")
    panel.root.get_by_role("button", name="Copy as curl").click()
    expect(panel.root.locator(".copy")).to_contain_text("Selected")
    assert page.evaluate("getSelection().toString()").startswith(f"curl '{url}/v1/completions'")


def test_the_key_is_asked_for_kept_and_never_copied(page, model):
    def answer(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    with running_server(model, "--api-key", KEY) as url:
        page.goto(url)
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("button", name="Cancel").click()
        expect(page.locator("#sampling .error")).to_contain_text("401")
        page.reload()
        answer("wrong")
        expect(dialog).to_contain_text("refused that key", use_inner_text=True)
        answer(KEY)
        expect(page.locator("#sampling tr.chosen")).to_be_visible()

        page.reload()
        panel = Panel(page, url, "scoring")
        expect(dialog).to_be_hidden()
        for form, program in ("curl", "sh"), ("Python", sys.executable):
            snippet = panel.copy(form)
            assert KEY not in snippet
            assert "choices" in json.loads(output_of(program, "-c", snippet, LOGITD_API_KEY=KEY))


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
    tab_to(".inspector button")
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
def test_every_shade_is_legible_and_has_its_own_underline(page, url, scheme):
    page.emulate_media(color_scheme=scheme)
    samples = Panel(page, url, "scoring").root.locator(".legend .token")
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
