"""A real server in a process of its own, on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

SERVE = [sys.executable, "-m", "logitd", "serve"]
LLM_SERVER = [sys.executable, "-c", "from logitd._entrypoints.cli.llm_server import main; main()"]
SMALL = {"LOGITD_BACKEND": "cpu", "LOGITD_THREADS": "1", "LOGITD_CACHE_MEMORY": "256MB"}
_LISTENING = re.compile(r"Serving .* at (http://\S+)\n")


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        self.url = wait_for(self._announced_url, timeout=180)

    @property
    def log(self):
        """All that it has written so far."""
        return self._log_file.read_text(encoding="utf-8")

    def _announced_url(self):
        assert self.process.poll() is None, f"The server exited:\n{self.log}"
        match = _LISTENING.search(self.log)
        return match and match[1]


def wait_for(condition, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


@contextmanager
def server_process(model, *flags, command=SERVE, env=None):
    """Yields a `Server`. Flags and `env` override the small defaults."""
    arguments = [*command, "--model", str(model), "--port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "server.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                arguments, stdout=log, stderr=log, env=os.environ | SMALL | (env or {})
            )
        try:
            yield Server(process, log_file)
        finally:
            process.terminate()
            try:
                process.wait(timeout=30)
            finally:
                process.kill()


@contextmanager
def running_server(model, *flags):
    """Yields the URL of `logitd serve`, such as `http://127.0.0.1:43210`."""
    with server_process(model, *flags) as server:
        yield server.url
