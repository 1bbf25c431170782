"""Running the attacks against a choice of private layers, and judging their surrogates."""
