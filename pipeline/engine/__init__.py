"""Planning and executing the steps of a graph against the cache."""
