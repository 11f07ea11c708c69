"""Typed questions about a text, answered by scoring the labels of their options."""
