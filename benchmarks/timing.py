"""Clocks and gauges that the benchmarks share."""

import subprocess
import sys
import time

import numpy as np


def seconds(function, repeats=1):
    """The median time of some calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def run_command(*arguments, package="qubicml", launcher=()):
    """Seconds and peak GiB of one command, from the start of its process."""
    # The peak is read inside, because a child starts with its parent's high-water mark.
    script = (
        f"import atexit, re, {package}.cli;"
        "status = lambda: open('/proc/self/status').read();"
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', status())[1]));"
        f"{package}.cli.main()"
    )
    command, start = [*launcher, sys.executable, "-c", script, *arguments], time.perf_counter()
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 2**20
