"""From a schema or a list of tools to a grammar that is safe to compile."""
