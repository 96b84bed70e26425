"""The benchmarks, and the script that builds the bundled model."""
