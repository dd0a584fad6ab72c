"""Running Python in other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def demo(recipe):
    """The flag with which a test's own model gets the demo's data and settings."""
    return "--config", ROOT / "recipes" / "configs" / f"{recipe}_demo.yaml"


def run(*arguments, env=None, cwd=ROOT, check=True):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch_two_ranks(*arguments):
    return run("-m", "tests.forks", *arguments)
