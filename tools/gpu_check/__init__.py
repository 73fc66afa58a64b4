"""`make gpu-check`: all that needs a GPU, in one command that needs no Ray, network or weights."""
