"""`tune`: a customer's fine-tuning."""
