"""`serve`: the private half behind `/v1/states`, or the whole model behind OpenAI's routes."""
