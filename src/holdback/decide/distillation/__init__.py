"""The copy that every API allows: a student that is trained on answers alone."""
