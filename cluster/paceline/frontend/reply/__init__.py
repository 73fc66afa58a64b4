"""From tokens back to text, reasoning and tool calls."""
