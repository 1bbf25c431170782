"""The ways to copy a partly published model, and the measures of how well they did."""
