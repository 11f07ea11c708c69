from tests.service.conftest import encode, lm, service

__all__ = ["encode", "lm", "service"]
