"""Paceline's operators: a torch reference, a native CPU core, and Triton kernels."""
