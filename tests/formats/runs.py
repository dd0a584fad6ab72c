"""The runs that wrote the fixtures. Each starts in a folder that holds a copy of `model`, and uses relative paths.

A fixture is found again only by the run that wrote it, so add runs for a new version and leave these as they are.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml
from datasets import Dataset
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import ModelConfig

import hf_optim
from hf_optim.pipelines.fusion import FusionPipeline, InfiFPOPipelineArguments
from hf_optim.pipelines.hybrid_cot import HybridCoTPipelineArguments, HybridPipeline
from hf_optim.scoring.fingerprint import digest
from hf_optim.scripts.arguments import parse_recipe
from hf_optim.synthesis import judge_responses, sample_responses
from hf_optim.trainers.preference.reference import InitialPolicy
from hf_optim.utils.cache import cache_root
from hf_optim.utils.folders import claim
from tests.formats import FIXTURES

HERE = Path(__file__).parent
PAIRS = [
    {"prompt": "the cat", "chosen": " sees a bird", "rejected": " and"},
    {"prompt": "a dog", "chosen": " finds the river", "rejected": " red red"},
    {"prompt": "the small bird", "chosen": " likes a house", "rejected": " today the"},
]
PROBLEMS = [{"prompt": "the cat", "answer": "4"}, {"prompt": "a red dog", "answer": "7"}]
TRAINING = {
    **{"output_dir": "out", "use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True},
    **{"max_steps": 4, "per_device_train_batch_size": 1, "learning_rate": 0.01, "save_strategy": "no"},
    "train_sampling_strategy": "sequential",
}


def restore(name, destination="."):
    return Path(shutil.copytree(FIXTURES / name, destination, dirs_exist_ok=True))


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def language_model():
    return AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")


def filled(module):
    """With weights that no generator of random numbers has touched, and that every processor computes alike."""
    for weight in module.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 13 - 6).view(weight.shape) / 16
    return module


def scores(command):
    command("evaluate", "model", "--no_card", "--output", "e.json", "--preferences", write_rows("p.jsonl", PAIRS))
    return json.loads(Path("e.json").read_text())["results"][0]


def samples():
    return sample_responses("model", ["the cat", "a dog"], num_responses=2, max_new_tokens=3, top_p=0.9, seed=1)


def reward_model():
    model = AutoModelForSequenceClassification.from_pretrained("model", num_labels=1).eval()
    filled(model.score)
    return model


def rewards(judge):
    return judge_responses([{**row, "completion": " \\boxed{4}"} for row in PROBLEMS], judge)


def tasks(command):
    task = {"task": "own", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task["dataset_kwargs"] = {"data_files": {"test": write_rows("p.jsonl", PAIRS)}, "cache_dir": "datasets"}
    task |= {"doc_to_text": "prompt", "doc_to_target": 0, "doc_to_choice": "{{[chosen, rejected]}}"}
    task |= {
        "target_delimiter": "",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    Path("tasks").mkdir()
    Path("tasks", "own.yaml").write_bytes(yaml.safe_dump(task).encode())
    command("evaluate", "model", "--no_card", "--output", "e.json", "--tasks", "own", "--include_path", "tasks")
    return json.loads(Path("e.json").read_text())["results"][0]


def edited_model():
    """Its weights match no checkpoint, so as a reference they are saved to the cache."""
    model = language_model()[0]
    model.model.norm.weight.data /= 2
    return model


def initial_policy(model, engine):
    return InitialPolicy(model, engine, cache_root(), Path("out"))


def stages(command):
    settings = {"model_name_or_path": "model", "source_models": [{"model": "model", "name": "source"}], **TRAINING}
    settings |= {"dataset_name": write_rows("problems.jsonl", PROBLEMS), "stages": ["sample", "judge"]}
    settings |= {"source_num_responses": 1, "pivot_num_responses": 1, "max_new_tokens": 2}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return command("infifpo_pipeline", "--config", "run.yaml")


def pro_trainer(**changes):
    args = hf_optim.PROConfig(**TRAINING | changes)
    return hf_optim.PROTrainer("model", args=args, train_dataset=Dataset.from_list(PAIRS))


def binary_pro_trainer(**changes):
    """Two of its six rows are desired, and they are shuffled."""
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen" and pair is not PAIRS[0]}
        for pair in PAIRS
        for side in ("chosen", "rejected")
    ]
    args = hf_optim.PROConfig(**TRAINING | {"train_sampling_strategy": "random", "max_steps": 8} | changes)
    return hf_optim.PROTrainer("model", args=args, train_dataset=Dataset.from_list(rows))


def synced_reference(checkpoint=None):
    """A trainer whose reference moves. The fixture holds 2 in every place of the one weight that trains."""
    model, args = language_model()[0].requires_grad_(False), hf_optim.DPOConfig(**TRAINING, sync_ref_model=True)
    model.model.norm.requires_grad_()
    trainer = hf_optim.DPOTrainer(model, args=args, train_dataset=Dataset.from_list(PAIRS))
    if checkpoint:
        trainer._sync.load(Path(checkpoint), args)
    return trainer


def pro_recipe(command, *flags):
    settings = {"model_name_or_path": "model", "dataset_name": write_rows("p.jsonl", PAIRS), **TRAINING}
    settings |= {"use_peft": True, "lora_r": 1, "save_strategy": "steps", "save_steps": 2}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return command("pro", "--config", "run.yaml", *flags)


def pazo_recipe(command, *flags):
    """When the fixture was written, a `learning_rate` that was set was MeZO's kind."""
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    settings = {"model_name_or_path": "model", "dataset_name": write_rows("p.jsonl", rows), **TRAINING}
    settings |= {"preconditioner": "mezo", "probe_size": 0.01, "save_strategy": "steps", "save_steps": 2}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return command("pazo", "--config", "run.yaml", *flags)


def sharded_recipe(command, *flags):
    """The fixtures were written on two ranks, with `fsdp` and a batch size of 1."""
    settings = {"model_name_or_path": "model", "dataset_name": write_rows("p.jsonl", PAIRS), **TRAINING}
    settings |= {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2, "adam_epsilon": 1e-4}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return command("pro", "--config", "run.yaml", *flags)


def study():
    from hf_optim.tuning import tune_freeze_thaw

    def build(params):
        rows, args = Dataset.from_list(PAIRS), hf_optim.PROConfig(**TRAINING | params)
        return hf_optim.PROTrainer("model", args=args, train_dataset=rows, eval_dataset=rows)

    return tune_freeze_thaw(build, {"learning_rate": [0.001, 0.03]}, "out", budget=1, segments=1, progress=False)


def longer_study(count, arms=False):
    """Both versions were stored with a `count` of 3."""
    from hf_optim.tuning import Arm, tune_freeze_thaw, tune_max_ucb

    def build(params):
        rows, args = Dataset.from_list(PAIRS), hf_optim.PROConfig(**TRAINING | params)
        return hf_optim.PROTrainer("model", args=args, train_dataset=rows, eval_dataset=rows)

    rates = [{"learning_rate": {"low": low, "high": 10 * low, "log": True}} for low in (1e-4, 3e-3)]
    if arms:
        return tune_max_ucb({"slow": Arm(build, rates[0]), "fast": Arm(build, rates[1])}, "out", trials=count)
    return tune_freeze_thaw(build, rates[1], "out", budget=count, segments=2, pool_size=4)


def constrained_trainer(**changes):
    new, kept = (
        Dataset.from_list([{"prompt": row["prompt"], "completion": row[side]} for row in PAIRS])
        for side in ("chosen", "rejected")
    )
    args = hf_optim.ConstrainedConfig(**TRAINING | changes)
    return hf_optim.ConstrainedTrainer("model", args=args, train_dataset=new, retained_dataset=kept)


def kl_limit_trainer(**changes):
    rows = Dataset.from_list([{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS])
    args = hf_optim.ConstrainedConfig(**TRAINING | {"kl_limit": 0.001, "max_new_tokens": 4} | changes)
    adapter = LoraConfig(r=1, target_modules=["v_proj"])
    return hf_optim.ConstrainedTrainer("model", args, train_dataset=rows, retained_dataset=rows, peft_config=adapter)


def mat_agent_trainer(**changes):
    """Its fourth step lies within its second interval."""
    features = (torch.arange(24) * 5 % 11 - 5).view(6, 4) / 4
    rows = [{"features": row, "labels": (row[:2] > 0).float()} for row in features]
    options = {"augmentations": ["none"], "optimizers": ["adamw", "sgd"], "losses": ["bce", "focal"]}
    options |= {"schedules": ["constant", "linear"], "decision_steps": 3, "max_steps": 9}
    args = hf_optim.MATAgentConfig(**TRAINING | options | changes)
    return hf_optim.MATAgentTrainer(filled(nn.Sequential(nn.Linear(4, 2))), args, train_dataset=rows, eval_dataset=rows)


def challenger_trainer(**changes):
    return mat_agent_trainer(losses=["bce", "asl"], try_budget=2.0, **changes)


def rank_parts():
    model = filled(nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)


def rank_step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(torch.tensor([1.0, -2.0])).square().sum().backward()
    optimizer.step()
    scheduler.step()


def curve_fit():
    from hf_optim.tuning import TransformerSampler

    sizes = {"dimensions": 1, "hidden_size": 4, "layers": 1, "bins": 4}
    return TransformerSampler.fit(**sizes, max_steps=3, checkpoint_path="fit.safetensors", progress=False)


def cooling_training():
    from hf_optim.cooling import Workload, train_policy

    workload = Workload(np.full((60, 2, 3), [50.0, 60.0, 70.0]), np.full(60, 10.0))
    return train_policy(workload=workload, steps=64, num_envs=2, hidden_size=4, output_dir="out", progress=False)


def ranking(command):
    Path("wins.csv").write_text("model,a,b\na,,0.75\nb,0.25,\n")
    command("rank_models", "--dataset_name", "wins.csv", "--output_dir", "out")
    return Path("out", "ranking.json")


def example_order(command):
    rows = [{"prompt": prompt, "completion": " sees a house"} for prompt in ("cat", "dog", "bird", "a cat", "a dog")]
    flags = "--examples", write_rows("mine.jsonl", rows[:2]), "--dataset_name", write_rows("rows.jsonl", rows[2:])
    sizes = "--random_orders", 1, "--search_rows", 1, "--held_out_rows", 2
    command("order_examples", "--model_name_or_path", "model", "--output_dir", "out", *flags, *sizes)
    return Path("out", "results.json")


def cooling_comparison(command):
    Path("day.csv").write_text("time_s,cdu1_kw,wet_bulb_c\n" + "".join(f"{15 * n},400,10\n" for n in range(4)))
    command("cooling", "--workload", "day.csv", "--output_dir", "out", "--policy", restore("cooling_trees_v1", "tree"))
    return Path("out", "comparison.json")


def owner(seed=0):
    with claim("out", "count", {"seed": seed}, results=["count.txt"]) as claimed:
        return claimed


def pazo_study(command):
    rows = write_rows("t.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS])
    settings = {"model_name_or_path": "model", "dataset_name": rows, "eval_dataset_name": rows, "max_steps": 1}
    plan = {"space": {"learning_rate": [1e-4, 1e-3]}, "budget": 2, "segments": 1}
    Path("s.yaml").write_text(yaml.safe_dump({**plan, "settings": {**settings, "use_cpu": True, "report_to": "none"}}))
    command("tune", "pazo", "--space", "s.yaml", "--output_dir", "out")


def recipes_study(command, trials):
    """A trainer that was renamed, an optimizer whose module has moved, and a default that has changed."""
    pairs = write_rows("p.jsonl", PAIRS)
    rows = write_rows("t.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS])
    arms = {
        "sft": {"settings": {"dataset_name": rows, "optimizer": "sara"}},
        "infifpo": {"settings": {"dataset_name": pairs, "source_models": ["model"]}},
    }
    for arm in arms.values():
        arm["settings"]["eval_dataset_name"] = arm["settings"]["dataset_name"]
    settings = {"model_name_or_path": "model", "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"}
    plan = {"arms": arms, "space": {"learning_rate": [1e-4, 1e-3]}, "metric": "eval_loss", "trials": trials}
    Path("s.yaml").write_text(yaml.safe_dump({**plan, "settings": settings}))
    command("tune", "--space", "s.yaml", "--output_dir", "out")


def stage_settings():
    """A digest of the settings in each stage's key, for both staged recipes."""
    settings = {"model_name_or_path": "model", "dataset_name": write_rows("problems.jsonl", PROBLEMS), **TRAINING}
    settings |= {"test_split_size": 0.5, "judge": "last_number"}
    short = write_rows("short.jsonl", [{"prompt": "a dog", "completion": "4"}])
    recipes = {
        "infifpo_pipeline": (
            FusionPipeline,
            InfiFPOPipelineArguments,
            hf_optim.InfiFPOConfig,
            {"source_models": ["model"]},
        ),
        "hybrid_cot": (
            HybridPipeline,
            HybridCoTPipelineArguments,
            hf_optim.HybridCoTConfig,
            {"short_dataset_name": short},
        ),
    }
    digests = {}
    for name, (pipeline, arguments, config, own) in recipes.items():
        Path("run.yaml").write_text(yaml.safe_dump(settings | own))
        recipe, args, model = parse_recipe(["--config", "run.yaml"], name, (arguments, config, ModelConfig))
        digests[name] = {stage.name: digest(stage.settings) for stage in pipeline(model, args, recipe).stages()}
    return digests
