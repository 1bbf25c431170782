"""Running attacks, and scoring their copies."""
