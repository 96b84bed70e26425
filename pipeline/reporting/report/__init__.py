"""The HTML report: the results of each stage, and an analysis of the errors."""
