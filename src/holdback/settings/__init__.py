"""Every flag, declared once with its type, default, range and help. Nothing here imports torch."""
