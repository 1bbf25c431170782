"""A filter for OpenAI-style servers. All but `forwarding` needs the standard library alone."""
