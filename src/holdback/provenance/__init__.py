"""Whether a suspect comes from the owner's model, and whose copy it is."""
