"""Choosing how each request is drafted for. Plain numbers: no Ray, no tensors."""
