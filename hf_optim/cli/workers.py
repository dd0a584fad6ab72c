"""`--workers`: the same command once on each device. The workers share a study through its folder, not through this."""

import codecs
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_WORKER_VARIABLE = "HF_OPTIM_WORKER"
# With -P, a file in the working folder cannot hide a package, just as for the `hf-optim` script.
_COMMAND = (sys.executable, "-P", "-u", "-c", "from hf_optim.cli.main import main; main()")
_POLL_SECONDS = 0.1


def is_worker() -> bool:
    return _WORKER_VARIABLE in os.environ


def environments(workers: int) -> list[dict[str, str]]:
    """What each worker's environment adds: one of the GPUs, if there are any, and an equal share of the cores."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        import torch

        visible = ",".join(map(str, range(torch.cuda.device_count())))
    gpus = [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    if 0 < len(gpus) < workers:
        raise ValueError(
            f"`--workers {workers}` needs as many GPUs, but there are {len(gpus)}. Lower it, or set "
            'CUDA_VISIBLE_DEVICES="" to work on the CPU.'
        )
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    threads = os.environ.get("OMP_NUM_THREADS", str(max(cores // workers, 1)))
    return [
        {
            _WORKER_VARIABLE: str(number),
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": gpus[number] if gpus else "",
        }
        for number in range(workers)
    ]


class _Worker:
    """Its output goes to files, since all workers print the same bar and the same result."""

    def __init__(self, argv: list[str], environment: dict[str, str], folder: Path, stack: ExitStack) -> None:
        self.name = environment[_WORKER_VARIABLE]
        files = [folder / f"{self.name}.{kind}" for kind in ("err", "out")]
        with files[0].open("wb") as err, files[1].open("wb") as out:
            self.process = subprocess.Popen(
                [*_COMMAND, *argv], env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        # A read may end within a character of the bar.
        decoder = codecs.getincrementaldecoder("utf-8")
        self._outputs = [(stack.enter_context(file.open("rb")), decoder("replace")) for file in files]
        stack.callback(self.process.wait)
        stack.callback(self.process.terminate)

    def show(self) -> None:
        """Print what it has printed since the last call."""
        for (file, decoder), stream in zip(self._outputs, (sys.stderr, sys.stdout), strict=True):
            print(decoder.decode(file.read()), end="", file=stream, flush=True)


def run_workers(argv: list[str], count: int) -> None:
    """Run `hf-optim` with `argv` in `count` processes, and show the output of one.

    If a worker is killed, the others go on. An error, such as bad input or a full disk, would hit all, and ends all.
    """
    with TemporaryDirectory() as folder, ExitStack() as stack:
        # So that a scheduler's request to stop reaches the workers too.
        previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        workers = [_Worker(argv, environment, Path(folder), stack) for environment in environments(count)]
        while workers:
            time.sleep(_POLL_SECONDS)
            codes = {worker: worker.process.poll() for worker in workers}
            workers[0].show()
            for worker, code in codes.items():
                if code is not None and code > 0:
                    worker.show()
                    sys.exit(code)
                if code is not None and code < 0:
                    workers.remove(worker)
                    logger.warning("Worker %s was killed by signal %d; %d left.", worker.name, -code, len(workers))
            if all(code == 0 for code in codes.values()):
                return
    raise ChildProcessError("All workers were killed, perhaps for lack of memory. The same command resumes the study.")
