"""All numba and LLVM code. Each kernel has a parity test against a reference implementation."""
