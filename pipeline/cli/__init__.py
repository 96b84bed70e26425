"""The `rcnn` command: argument parsing and printing. Imports are lazy, so that `--help` is fast."""
