"""Typed questions about a text, answered by scoring the labels of their options."""

from logitd._serving.decisions.shapes import DecisionTask, SystemOneTask

__all__ = ["DecisionTask", "SystemOneTask"]
