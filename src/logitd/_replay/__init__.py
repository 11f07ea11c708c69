"""Files in, files out: replay, perplexity and diff."""
