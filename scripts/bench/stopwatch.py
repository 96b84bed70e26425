"""Run a command, and write its wall time, CPU time and peak memory to a JSON file.

    python stopwatch.py REPORT COMMAND...

A child process inherits its parent's peak resident set size, so this parent imports as little as possible.
"""

import json
import os
import sys
import time

if __name__ == "__main__":
    report_path, *command = sys.argv[1:]
    start_time = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start_time
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with open(report_path, "w") as file:
        json.dump([seconds, usage.ru_utime + usage.ru_stime, peak_bytes], file)
    sys.exit(os.waitstatus_to_exitcode(status))
