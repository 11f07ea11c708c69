"""The jobs that add columns to rows of texts: `score`, `classify` and `perplexity`."""
