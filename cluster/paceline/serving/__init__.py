"""A target engine as a service: admission, plans, failover and metrics. It needs no Ray."""
