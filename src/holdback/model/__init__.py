"""Opening, reading, running and writing models, and knowing which of them are public."""
