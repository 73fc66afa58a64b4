"""The operators on the native CPU core, whose source is in `core/`."""
