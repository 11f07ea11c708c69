"""Drives the playground as its user would."""

import csv
import io
import json
import math
import re
from itertools import pairwise

import pytest
import regex
from playwright.sync_api import expect

MARKUP = '"><script>alert(1)</script><img/src=x/onerror=alert(2)>'
VIEWS = {"scoring": "score", "ranking": "score", "sampling": "sample", "steering": "steer"}
ALL_VIEWS = VIEWS | {"comparing": "steer", "deciding": "decide"}
ELSEWHERE = "/static/icon.svg"
# One call, where Playwright's own takes several for each field.
_FILL = """(form, [values, submits]) => {
    for (const [name, value] of Object.entries(values)) {
        form.elements[name][typeof value === "boolean" ? "checked" : "value"] = value;
        form.elements[name].dispatchEvent(new Event("input", { bubbles: true }));
    }
    if (submits) form.querySelector("[type=submit]").click();
}"""

_BOXES = """(root, pieces) => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    let [node, from] = [walker.nextNode(), 0];
    return pieces.map((piece) => {
        while (!node.data.includes(piece, from)) [node, from] = [walker.nextNode(), 0];
        const range = new Range();
        range.setStart(node, node.data.indexOf(piece, from));
        range.setEnd(node, (from = range.startOffset + piece.length));
        const { left, right, top, bottom } = range.getBoundingClientRect();
        return [left, right, (top + bottom) / 2];
    });
}"""


class Panel:
    """One form and its result. That is its example's only in a test with `own_load`."""

    def __init__(self, page, url, name):
        page.goto(f"{url}/#{ALL_VIEWS[name]}")
        self.page = page
        self.root = page.locator(f"#{name}")
        self.tokens = self.root.locator(".passage .token")
        self.why = self.root.locator(".why")
        self.error = self.root.get_by_role("alert")
        self.warnings = self.root.locator(".warnings .warning")
        self.outdated = self.root.locator(".outdated")
        self.gaps = self.root.locator(".gaps")
        self.alternatives = self.root.locator(".inspector button.name")
        self.summary = self.root.locator(".summary")
        expect(self.root).to_be_visible()
        self.wait()

    def wait(self):
        expect(self.root).to_have_attribute("aria-busy", "false")

    def field(self, name):
        return self.root.locator(f"[name='{name}']")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def run(self, **values):
        self.start(**values)
        self.wait()

    def start(self, **values):
        self.root.locator("> form").evaluate(_FILL, [values, True])

    def fill(self, **values):
        self.root.locator("> form").evaluate(_FILL, [values, False])

    def upload(self, module, name="sampler.wasm"):
        self.field("kind").select_option("sampler_wasm")
        file = {"name": name, "mimeType": "application/wasm", "buffer": module}
        self.field("sampler_wasm").set_input_files(file)

    @property
    def text(self):
        return self.root.locator(".passage").text_content()

    @property
    def names(self):
        """The clusters as a screen reader hears them, less their figures."""
        labels = self.tokens.evaluate_all("all => all.map(token => token.ariaLabel)")
        return [label.partition(", ")[0] for label in labels]

    def marked(self):
        return self.tokens.evaluate_all(
            "all => all.flatMap((token, i) => token.matches('.marked') ? [i] : [])"
        )

    def select(self, index):
        self.tokens.nth(index).dispatch_event("click")

    def select_token(self, names, index):
        """Selects one of the tokens `names`, opening its cluster if need be."""
        place, piece = place_of(names, index)
        self.select(place)
        if piece:
            self.root.locator(".pieces button").nth(piece).click()

    def bits(self):
        return self.tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--bits'))")

    def add(self, text):
        self.root.get_by_label("Add a token").fill(text)
        self.root.get_by_label("Add a token").press("Enter")
        expect(self.root.get_by_label("Add a token")).to_have_value("")

    def sent(self):
        """The body of the request behind the result."""
        [body] = json.loads(self.copy("replay line")).values()
        return body

    def table(self):
        """The inspector's cells, by the name at the head of their row."""
        expect(self.root.locator("td", has_text="…")).to_have_count(0)
        rows = self.root.locator(".inspector tbody tr").evaluate_all(
            """rows => rows.map(row => [
                (row.querySelector('.name') ?? row.cells[0]).textContent,
                [...row.querySelectorAll('td')].map(cell => cell.textContent),
            ])"""
        )
        return dict(rows)

    def copy(self, form):
        self.root.get_by_role("button", name=f"Copy as {form}").click()
        expect(self.root.locator(".copy [role=status]")).to_have_text("Copied.")
        expect(self.root.locator(".copy pre")).to_be_visible()
        return self.page.evaluate("navigator.clipboard.readText()")

    def downloaded(self):
        """The rows of its CSV file."""
        with self.page.expect_download() as download:
            self.button("Download CSV").click()
        data = download.value.path().read_bytes()
        assert data.startswith(b"\xef\xbb\xbf")
        return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))

    def odds(self):
        """Compare's masked and true odds, by text."""
        cells = self.root.locator("tbody :is(th, td)").all_text_contents()
        return {cells[i]: cells[i + 1 : i + 3] for i in range(0, len(cells), 3)}


def spelled(name):
    stand_ins = {" ": "␣", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
    return "".join(stand_ins.get(c, c if c.isprintable() else f"\\u{{{ord(c):x}}}") for c in name)


def bytes_of(name):
    if re.fullmatch(r"bytes:(\\x..)+", name):
        return bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
    return name.encode()


def clusters(names):
    """The tokens' indices, cut wherever cutting their bytes changes no character of the text."""

    def characters(names):
        return regex.findall(r"\X", b"".join(map(bytes_of, names)).decode(errors="replace"))

    whole = characters(names)
    cuts = [i for i in range(len(names)) if characters(names[:i]) + characters(names[i:]) == whole]
    return [range(start, end) for start, end in zip(cuts, [*cuts[1:], len(names)], strict=True)]


def place_of(names, index):
    """A token's cluster, and its place within that."""
    return next((i, index - run.start) for i, run in enumerate(clusters(names)) if index in run)


def shown(names):
    """What `Panel.names` should be for these tokens."""

    def label(run):
        data = b"".join(bytes_of(names[i]) for i in run)
        return names[run.start] if len(run) == 1 else data.decode(errors="replace")

    return [spelled(label(run)) for run in clusters(names)]


def summed_bits(names, logprobs):
    return [-sum(logprobs[i] or 0 for i in run) / math.log(2) for run in clusters(names)]


def assert_shows(percentage, logprob):
    assert float(percentage.strip("≈ <>%")) == pytest.approx(100 * math.exp(logprob), abs=0.1)


def assert_reads_left_to_right(locator, *pieces):
    """Each piece of the element's text is drawn after the one before it, or on a later line."""
    boxes = locator.evaluate(_BOXES, pieces)
    for (_, right, middle), (left, _, next_middle) in pairwise(boxes):
        assert left >= right - 0.5 or next_middle > middle + 10


def assert_no_markup_got_in(page):
    assert page.locator("body script, img").count() == 0
