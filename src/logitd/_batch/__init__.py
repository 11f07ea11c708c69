"""The batch runner: files in, files out, in order, and resumable."""
