"""What an owner publishes, and what a customer sees."""
