"""Sampler programs in WebAssembly. Importing this package loads wasmtime."""
