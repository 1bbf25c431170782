"""`plan`: advice for each kind of customer."""
