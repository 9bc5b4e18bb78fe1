"""Run the benchmarks, each in a process of its own: all of them, or those named."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

NAMES = ("requests", "distant", "busy", "profile", "api", "storage", "database", "throughput", "lockout")
NAMES += ("console", "scale", "faults", "replay")
PACKAGES = ("Django", "djangorestframework", "django-redis", "redis", "django-ratelimit", "django-smart-ratelimit")
PACKAGES += ("django-axes", "limits", "throttled-py")

if sys.argv[1:2] == ["against"]:
    sys.exit(subprocess.run([sys.executable, "-m", "tests.benchmarks.against", *sys.argv[2:]]).returncode)
chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},", end=" ")
print(", ".join(f"{name} {version(name)}" for name in PACKAGES), flush=True)
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)
