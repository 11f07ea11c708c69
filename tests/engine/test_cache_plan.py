import pytest

from logitd._engine.cache import plan_cache, token_bytes
from tests.support.engine import cpu_backend
from tests.support.tiny import write_llama


@pytest.mark.parametrize(("free", "held"), [(40_000, 10_000), (10_000, 4096), (6000, 3000)])
def test_the_default_cache_takes_up_to_half_of_free_memory_to_hold_a_window(
    tmp_path, monkeypatch, free, held
):
    """Both figures are in tokens."""
    backend = cpu_backend(write_llama(tmp_path, max_position_embeddings=8192))
    monkeypatch.setattr(backend, "free_memory", lambda: free * token_bytes(backend))
    assert plan_cache(backend, None, None).tokens == held
