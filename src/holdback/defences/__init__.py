"""What an owner can do to a model before part of it is published."""
