import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.tiny import write_llama

# On tiny models, torch's threads spend far longer meeting than working.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs all that a test can lack, so only a `skipif` on the machine may skip there."""
    report = yield
    by_marker = report.when == "setup" and item.get_closest_marker("skipif")
    if report.skipped and os.environ.get("CI") and not by_marker:
        report.outcome = "failed"
        report.longrepr = report.longrepr[2]
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Llama with a byte-level tokenizer and a chat template."""
    return write_llama(tmp_path_factory.mktemp("tiny-llama"))
