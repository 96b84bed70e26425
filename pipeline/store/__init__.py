"""The cache: content-addressed artifacts, their fingerprints, and the history of runs."""
