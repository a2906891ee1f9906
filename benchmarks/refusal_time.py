"""How soon, and in how much memory, a parameter file past a limit is refused.

PYTHONPATH=tests/settings python benchmarks/refusal_time.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from test_yaml_limits import REFUSED
from timing import print_ratio, side_by_side

# The process reports its own peak: its resource usage would include this one's at the fork.
READER = """
import sys, hpcdev
try:
    hpcdev.bind(sys.argv[1], device_selection="cpu")
except hpcdev.SettingsError:
    print("refused")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
SMALL = "a small file"
peaks = {}


def reading(name, path):
    def run():
        done = subprocess.run([sys.executable, "-c", READER, path], capture_output=True, check=True)
        *refused, kib = done.stdout.split()
        if bool(refused) == (name == SMALL):
            sys.exit(f"{name}: {'refused' if refused else 'not refused'}")
        peaks[name] = int(kib) * 1024 / 1e6

    return run


with tempfile.TemporaryDirectory() as directory:
    texts = {SMALL: 'deviceOffset: "1"\n'} | {name: make() for name, (make, _) in REFUSED.items()}
    for name, text in texts.items():
        Path(directory, name).write_text(text)
    times = side_by_side({name: reading(name, Path(directory, name)) for name in texts}, rounds=5)

print_ratio(times, max(times, key=times.get), SMALL)
print(f"target 1 s for each of {len(REFUSED)}: {'met' if max(times.values()) < 1 else 'MISSED'}")
print(f"peak memory: at most {max(peaks.values()):.0f} MB ({SMALL}: {peaks[SMALL]:.0f} MB)")
