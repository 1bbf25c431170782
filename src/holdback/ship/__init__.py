"""Preparing a model for customers, and serving it."""
