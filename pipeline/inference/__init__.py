"""The model, its file, and the `Detector` that runs it."""
