"""What converters have left out or got wrong, as llama.cpp and Ollama correct it when they load.

A correction touches only a file whose results it changes. The config and the tokenizer go into a
model's identity, so any other change would stop a run from resuming.
"""
