"""Measures logitd beside its peers. See docs/performance.md."""
