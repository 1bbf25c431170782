"""`harden`: moving a fine-tune into its first layers, so that the rest is the public base."""
