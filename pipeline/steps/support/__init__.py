"""Loading the weights and training data that several steps read from the cache."""
