"""Quantised safetensors: what a config says of them, and the layouts of their tensors."""
