"""What a model's outputs give away about its last layer."""
