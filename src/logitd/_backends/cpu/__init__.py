"""The backend on our own kernels."""
