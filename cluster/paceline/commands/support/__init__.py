"""What commands are built from, and nothing else uses."""
