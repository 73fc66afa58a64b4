"""From settings to loaded engines: which models, where, and in how much memory."""
