"""Holds back or alters the real server's answers, as the tiny model outruns any click."""

import json

_INSTALL = r"""() => {
    if (window.network) return;
    const network = (window.network = { rules: [], allowed: 0, waiting: 0, wake() {} });
    const original = fetch;
    const turn = async (signal) => {
        network.waiting++;
        while (network.allowed < 1 && !signal.aborted) {
            await new Promise((wake) => {
                network.wake = wake;
                signal.addEventListener("abort", wake);
            });
        }
        network.waiting--;
        signal.throwIfAborted();
        network.allowed--;
    };
    // How many tokens share an event is up to the server, so they are parted here.
    const parted = (event) => {
        const chunk = event.includes('"tokens"') && JSON.parse(event.slice("data:".length));
        if (!chunk) return [event];
        const [{ logprobs, token_ids: ids, ...choice }] = chunk.choices;
        return ids.map((id, i) => {
            const lists = Object.entries(logprobs).map(([name, list]) => [name, [list[i]]]);
            const early = i < ids.length - 1 && { text: "", finish_reason: null };
            const own = { token_ids: [id], logprobs: Object.fromEntries(lists), ...early };
            return `data: ${JSON.stringify({ ...chunk, choices: [{ ...choice, ...own }] })}\n\n`;
        });
    };
    window.fetch = async (route, options) => {
        const rule = network.rules.find(({ match }) => `${route} ${options.body}`.includes(match));
        if (!rule) return original(route, options);
        if (!rule.lasts) network.rules.splice(network.rules.indexOf(rule), 1);
        if (rule.status) return new Response(rule.body, { status: rule.status });
        if (rule.holds) await turn(options.signal);
        const response = await original(route, options);
        let text = await response.text();
        for (const [old, other] of rule.changes ?? []) text = text.replaceAll(old, () => other);
        if (!rule.drips) return new Response(text, { status: response.status });
        const events = text.split(/(?<=\n\n)/).flatMap(parted);
        return new Response(new ReadableStream({ async pull(stream) {
            if (!events.length) return stream.close();
            await turn(options.signal);
            stream.enqueue(new TextEncoder().encode(events.shift()));
        }}));
    };
}"""

STREAM = '"stream":true'
TWIN = '"processed"'


class Network:
    """A rule applies to the next request whose route or body holds `match`."""

    def __init__(self, page):
        self._page = page
        page.evaluate(_INSTALL)

    def _add(self, match, **rule):
        self._page.evaluate("rule => network.rules.push(rule)", {"match": match, **rule})

    def drip(self):
        """The next stream gives a token for each that `allow` allows."""
        self._add(STREAM, drips=True)

    def hold(self, match):
        self._add(match, holds=True)

    def refuse(self, match, status, **error):
        self._add(match, status=status, body=json.dumps({"error": error}))

    def change(self, match, changes, *, lasts=False):
        self._add(match, changes=list(changes.items()), lasts=lasts)

    def allow(self, count=1_000_000):
        self._page.evaluate("count => { network.allowed = count; network.wake(); }", count)

    def wait_until_held(self):
        self._page.wait_for_function("() => network.waiting > 0 && network.allowed < 1")
