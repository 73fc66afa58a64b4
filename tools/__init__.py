"""Tools for working on Paceline, which are not installed with it."""
