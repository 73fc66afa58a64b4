"""From a chat or a text to tokens."""
