"""The Ray Serve deployments: thin actors around code that knows nothing of Ray."""
