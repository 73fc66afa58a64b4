"""A simulated cluster under the real router, to compare placements without the cards."""
