"""Programs that see all of a request's branches: beam search, WebAssembly and Python."""
