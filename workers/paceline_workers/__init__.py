"""The target and drafter engines, with their models, file formats, link and training."""
