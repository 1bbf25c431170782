"""`audit`: what outputs give away of a model's last layer."""
