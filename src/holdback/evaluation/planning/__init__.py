"""`plan`: the resilience score, the attacks that cost little, and the decision that follows."""
