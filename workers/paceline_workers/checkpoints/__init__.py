"""Finding, reading and checking checkpoints. Nothing here imports torch until a tensor is read."""
