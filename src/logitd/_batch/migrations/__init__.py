"""Brings the resume files of earlier releases up to date. Nothing else knows their formats."""

from logitd._batch.migrations.files import ResumedJob, migrate
from logitd._batch.migrations.models import is_same_model, pinned_prefix

__all__ = ["ResumedJob", "is_same_model", "migrate", "pinned_prefix"]
