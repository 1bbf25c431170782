"""Marks that name a customer, and `match`, which finds them."""
