"""Drives the playground as its user would."""

import math

import pytest
from playwright.sync_api import expect

MARKUP = '"><script>alert(1)</script><img/src=x/onerror=alert(2)>'
VIEWS = {"scoring": "score", "ranking": "score", "sampling": "sample", "steering": "steer"}


class Panel:
    """One form and its result, once its example has run."""

    def __init__(self, page, url, name):
        page.goto(f"{url}/#{VIEWS[name]}")
        self.page = page
        self.root = page.locator(f"#{name}")
        self.tokens = self.root.locator(".passage .token")
        self.why = self.root.locator(".why")
        self.error = self.root.get_by_role("alert")
        self.summary = self.root.locator(".summary")
        self.wait()

    def wait(self):
        expect(self.root).to_have_attribute("aria-busy", "false")

    def field(self, name):
        return self.root.locator(f"[name={name}]")

    def run(self, **values):
        for name, value in values.items():
            if name == "kind":
                self.field(name).select_option(value)
            elif isinstance(value, bool):
                self.field(name).set_checked(value)
            else:
                self.field(name).fill(str(value))
        self.root.locator("[type=submit]").click()
        self.wait()

    def upload(self, module, name="sampler.wasm"):
        self.field("kind").select_option("sampler_wasm")
        file = {"name": name, "mimeType": "application/wasm", "buffer": module}
        self.field("sampler_wasm").set_input_files(file)

    @property
    def text(self):
        return self.root.locator(".passage").text_content()

    @property
    def names(self):
        """The tokens as a screen reader hears them, less their figures."""
        labels = self.tokens.evaluate_all("all => all.map(token => token.ariaLabel)")
        return [label.partition(", ")[0] for label in labels]

    def marked(self):
        return self.tokens.evaluate_all(
            "all => all.flatMap((token, i) => token.matches('.marked') ? [i] : [])"
        )

    def select(self, index):
        self.tokens.nth(index).dispatch_event("click")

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


def spelled(name):
    stand_ins = {" ": "␣", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
    return "".join(stand_ins.get(c, c if c.isprintable() else f"\\u{{{ord(c):x}}}") for c in name)


def assert_shows(percentage, logprob):
    assert float(percentage.strip("<>%")) == pytest.approx(100 * math.exp(logprob), abs=0.1)


def assert_no_markup_got_in(page):
    assert page.locator("body script, img").count() == 0
