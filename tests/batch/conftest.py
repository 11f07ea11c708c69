import logging
import sys

import pytest

from logitd._entrypoints.cli.main import main
from logitd._interface.options import Options
from logitd._opening import open_service
from tests.batch.support import SMALL, Finished


@pytest.fixture
def cli(tiny_model, tmp_path, monkeypatch, capfd):
    """Runs `logitd` in this process, in an empty folder, with the tiny model as its default."""
    monkeypatch.chdir(tmp_path)
    for name, value in (SMALL | {"LOGITD_MODEL": str(tiny_model)}).items():
        monkeypatch.setenv(name, value)
    logger = logging.getLogger("logitd")
    for name in "handlers", "level", "propagate":
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["logitd", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        finished = Finished(ended.value.code, *capfd.readouterr())
        assert "Traceback" not in finished.err, finished.err
        return finished

    return run


@pytest.fixture(scope="module")
def service(tiny_model):
    options = Options(model=str(tiny_model), backend="cpu", threads=1, cache_memory=16 << 20)
    with open_service(options) as opened:
        yield opened
