"""`harden`: a fine-tune moved into its first layers."""
