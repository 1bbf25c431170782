"""The marks, the tests for them, and `mark`."""
