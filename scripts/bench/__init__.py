"""Benchmarks of rcnn and its peers. See `python -m scripts.bench --help`."""

import os

# Every benchmark process imports this package before ONNX Runtime, and its child processes inherit this.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
