"""`customer`: the commands that keep the file of keys."""
