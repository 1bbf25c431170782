"""What the guard and `serve` share: ASGI plumbing, listening, API keys and their usage."""
