"""Wire types, errors and limits."""
