"""The operators that have Triton kernels."""
