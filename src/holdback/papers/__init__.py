"""The papers' experiments, each set beside what its paper claims."""
