"""Training a drafter on the replies of a running server."""
