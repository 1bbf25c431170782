"""The one trainer, and what it lowers."""
