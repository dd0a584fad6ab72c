"""Ranks and recipes in forked processes, which share one import of the libraries.

python -m tests.forks MODULE ...    runs a module on two ranks
"""

import gc
import os
import runpy
import signal
import sys
import time
import traceback

import torch

from tests.processes import free_port


def preload():
    """No tensor may be computed before a fork: the child would lack the parent's threads."""
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")
    from transformers import GPT2LMHeadModel, LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401

    import hf_optim.pipelines.fusion  # noqa: F401

    torch.set_num_threads(1)
    gc.freeze()  # or each child's collections would walk, and so copy, all that was imported


def fork(work, env=None, cwd=None, log=None):
    """The id of a process that runs `work`, and ends as Python would."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        os.environ.update({name: str(value) for name, value in (env or {}).items()})
        os.chdir(cwd or ".")
        for stream in (1, 2) if log else ():
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        work()
        status = 0
    except SystemExit as ending:
        print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def rank_settings(hosts=1, ranks=2):
    """The environments of the ranks, on one host or spread over several."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks // hosts}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [{**shared, "RANK": rank, "LOCAL_RANK": rank % (ranks // hosts)} for rank in range(ranks)]


def wait(children, patience=600):
    """Their exit codes. None stands for one that hung."""
    codes, deadline = dict.fromkeys(children), time.monotonic() + patience
    while None in codes.values() and time.monotonic() < deadline:
        time.sleep(0.02)
        for child in (child for child, code in codes.items() if code is None):
            ended, status = os.waitpid(child, os.WNOHANG)
            codes[child] = os.waitstatus_to_exitcode(status) if ended else None
    for child in (child for child, code in codes.items() if code is None):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return list(codes.values())


if __name__ == "__main__":
    preload()
    del sys.argv[0]
    ranks = [fork(lambda: runpy.run_module(sys.argv[0], run_name="__main__"), env) for env in rank_settings()]
    sys.exit(wait(ranks) != [0, 0])
