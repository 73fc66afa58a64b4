"""Distilling a block drafter from a target."""
