"""What targets and drafters say to each other, and how it travels."""
