"""The HTTP API, as an ASGI application over a front end."""
