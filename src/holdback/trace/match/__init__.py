"""`match`: whether a suspect is the owner's, and whose copy it is."""
