"""Text in, text out. The same code serves HTTP, `generate` and `bench`, without Ray."""
