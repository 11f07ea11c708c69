"""`--model URL`: another OpenAI-compatible server as the engine."""

from logitd._remote.service import RemoteService

__all__ = ["RemoteService"]
