"""Chat templates, and the forms in which models write reasoning and tool calls."""
