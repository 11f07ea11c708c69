"""The tokenizer, and what is derived from its vocabulary."""
