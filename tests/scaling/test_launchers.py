"""The shipped launcher files, through Accelerate's own parser, and what each back end refuses."""

import os
import subprocess

import pytest
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env

from hf_optim import PaZOConfig, PROConfig
from hf_optim.trainers.sharding import asks_for, check_back_end
from tests import tiny
from tests.processes import ROOT

CONFIGS = {"single_gpu": 1, "ddp": 8, "fsdp2": 8, "zero3": 8, "multi_node": 16}


def launcher(*flags):
    return _validate_launch_command(launch_command_parser().parse_args(list(map(str, flags))))[0]


@pytest.mark.parametrize("name", CONFIGS)
def test_accelerate_reads_the_config_and_we_accept_it(name, tmp_path, monkeypatch):
    options = launcher("--config_file", ROOT / "recipes" / "accelerate_configs" / f"{name}.yaml", "script.py")
    assert (options.num_processes, options.use_deepspeed) == (CONFIGS[name], name == "zero3")
    if name in ("fsdp2", "multi_node"):
        args = PROConfig(**tiny.settings(tmp_path))
        monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
        monkeypatch.setattr(os, "environ", prepare_multi_gpu_env(options))
        monkeypatch.setattr(PROConfig, "world_size", 8)
        assert asks_for(args, "fsdp")
        check_back_end(args)
        os.environ["FSDP_VERSION"] = "1"
        with pytest.raises(ValueError, match="FSDP 1"):
            check_back_end(args)


def test_the_slurm_script_gives_each_node_its_launch(tmp_path):
    stand_ins = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'shift; SLURM_NODEID=1 "$@"',
        "accelerate": "printf '%s\\n' \"$@\"",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "",
        "SLURM_NNODES": "3",
        "SLURM_GPUS_ON_NODE": "4",
    }
    command = ["recipes/slurm.sh", "recipes/pro.py", "--output_dir", "a b"]
    _, _, config, *flags = subprocess.check_output(command, env=env, cwd=ROOT, text=True).splitlines()
    options = launcher("--config_file", ROOT / config, *flags)
    assert (options.num_processes, options.machine_rank, options.main_process_ip) == (12, 1, "first")
    assert options.use_fsdp and options.training_script_args == ["--output_dir", "a b"]


@pytest.mark.parametrize(
    ("config", "variable", "options", "message"),
    [
        (PROConfig, "FSDP", {}, "several processes"),
        (PROConfig, "DEEPSPEED", {}, "DeepSpeed is off with `use_cpu`"),
        (PaZOConfig, "FSDP", {}, "several processes"),
    ],
)
def test_a_back_end_that_would_silently_be_off_is_refused(tmp_path, monkeypatch, config, variable, options, message):
    args = config(**tiny.settings(tmp_path, **options))
    monkeypatch.setenv(f"ACCELERATE_USE_{variable}", "true")
    with pytest.raises(ValueError, match=message):
        args._check()
