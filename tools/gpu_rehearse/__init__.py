"""`make gpu-rehearse`: what can be learned of a GPU step without a GPU."""
