"""The child process of `measure_function`: `python -m scripts.bench.worker FILE`."""

import pickle
import sys
from pathlib import Path


def main(path: Path) -> None:
    """Replace the pickled setup and workload at `path` with the wall time, the CPU time and the result."""
    setup, workload = pickle.loads(path.read_bytes())
    function = setup(workload)
    timer = workload.timer
    timer.start()
    result = function()
    timer.stop()
    path.write_bytes(pickle.dumps((timer.seconds, timer.cpu_seconds, result)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
