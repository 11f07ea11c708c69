"""Texts in rows: reading them from files of any format, and writing them with added columns."""
