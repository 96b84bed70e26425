"""One `Step` class per artifact kind: it reads its inputs, calls a stage, and returns the file's bytes."""
