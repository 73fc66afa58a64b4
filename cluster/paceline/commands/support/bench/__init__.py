"""`paceline bench`: the same prompts in each mode, interleaved."""
