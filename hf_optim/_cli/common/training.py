"""What every recipe does around its trainer: check, train, evaluate, save and push."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import TrainingArguments
from transformers.trainer_utils import HubStrategy
from trl import ModelConfig

from hf_optim._cli.common.arguments import DataArguments, RecipeArguments, parse_recipe
from hf_optim._cli.common.progress import show_briefly
from hf_optim._cli.common.resuming import checkpoint_to_resume, run_key
from hf_optim._shards import is_sharded
from hf_optim.reporting._plot import History
from hf_optim.scoring._architecture import base_model, name_of
from hf_optim.scoring._sharding import loading_whole
from hf_optim.scoring.dtypes import is_half
from hf_optim.trainers._recording import Recording


def training_command(name: str, classes: tuple[type, ...], make_trainer: Callable[..., Recording]) -> Callable:
    """The `main(argv)` of a recipe whose `make_trainer` takes an instance of each of the `classes`."""

    def main(argv: list[str]) -> None:
        recipe, args, model = parse_recipe(argv, name, classes)
        if isinstance(model, ModelConfig):
            check_export(recipe, args, model)
        train_and_export(make_trainer(recipe, args, model), recipe)

    return main


def check_export(recipe: RecipeArguments, args: TrainingArguments, model: ModelConfig) -> None:
    """Refuse, before any work, an export that would not load as the trained model."""
    if recipe.merge_adapter and not model.use_peft:
        raise ValueError("`merge_adapter` needs an adapter to merge. Add `use_peft`.")
    if recipe.merge_adapter:
        args.hub_strategy = HubStrategy.END  # an adapter pushed on the way would be applied on top of the merge
        args._merges_adapter = True  # for the estimate of the disk
    saves_adapter = model.use_peft and not recipe.merge_adapter
    other_kind = Path(args.output_dir, "config.json" if saves_adapter else "adapter_config.json")
    if other_kind.exists():
        raise ValueError(
            f"{args.output_dir} holds {'a full model' if saves_adapter else 'an adapter'} from another run, and "
            "`from_pretrained` would combine it with this one's result. Choose another `output_dir`, or empty it."
        )


def train_and_export(
    trainer: Recording, recipe: DataArguments, summary: Callable[[History], str] | None = None
) -> None:
    """A recipe's own `summary` words the held-out result."""
    metrics, args, say = train_and_save(trainer, recipe), trainer.args, trainer.accelerator.print
    history = trainer.state.log_history
    if metrics:
        say(summary(history) if summary else _summary(metrics, history))
    else:
        say("Not evaluated: there is no held-out data. Give `eval_dataset_name` or `test_split_size`.")
    say(f"Saved the model and its card to {args.output_dir}")
    if args.push_to_hub:
        say(f"Pushed it to {trainer.hub_model_id}")
    trainer.accelerator.end_training()


def train_and_save(trainer: Recording, recipe: DataArguments) -> dict[str, Any]:
    """Returns the held-out metrics."""
    args = trainer.args
    if recipe.ignore_bias_buffers:
        masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(trainer.model, masks)
    trainer._dataset_name = " + ".join(part.path for part in recipe.datasets) or recipe.dataset_name
    # The export aims at the dtype of the user's checkpoint, also where the recipe or an earlier stage made the model.
    trainer._export.start(trainer.model, args, trainer._origin.get("base_model") or name_of(trainer.model))
    trainer._run_key = run_key(trainer)
    if checkpoint := checkpoint_to_resume(args, trainer._run_key):
        trainer.accelerator.print(f"Going on from {checkpoint}. `--resume_from_checkpoint false` starts afresh.")
    args.eval_on_start &= trainer.eval_dataset is not None  # a demo's file may set it; the summary says what is lacking
    show_briefly(trainer)
    result = trainer.train(resume_from_checkpoint=checkpoint)
    merges = isinstance(recipe, RecipeArguments) and recipe.merge_adapter
    if not merges:  # "after" is measured on the values that are saved, in the arithmetic of "before"
        trainer._export.round(trainer.model, trainer._export.plan(trainer.model))
    metrics = _evaluate(trainer)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry] or [result.training_loss]
    if not math.isfinite(losses[-1]) and not math.isfinite(metrics.get("eval_loss", math.nan)):
        raise FloatingPointError("Training ended with a loss that is not finite, so nothing is saved. Lower the rate.")
    if merges:
        return _save_merged(trainer) or metrics
    trainer.save_model()  # which pushes, if asked to
    return metrics


def _evaluate(trainer: Recording) -> dict[str, Any]:
    return {} if trainer.eval_dataset is None else trainer.evaluate()


def _save_merged(trainer: Recording) -> dict[str, Any]:
    """Keep the adapter in `adapter/`, and save the merged model. Returns its metrics, if rounding has changed them."""
    folder, model = Path(trainer.args.output_dir, "adapter"), trainer.model
    metrics: dict[str, Any] = {}
    trainer.save_model(str(folder), _internal_call=True)
    # Merging into 4 or 8 bits would round most of the adapter away.
    reloads = getattr(base_model(model), "is_quantized", False) or is_sharded(model) or trainer.is_deepspeed_enabled
    if reloads and not trainer.args.should_save:
        return metrics
    if reloads:
        model = PeftModel.from_pretrained(_reloaded_base(trainer), folder, torch_device="cpu")
    plan = trainer._export.plan_merge(model, is_measured=not reloads)
    merges_early = is_half(plan.dtype) and not reloads  # to evaluate what rounding leaves of the adapter
    if merges_early:
        model.merge_adapter()
        trainer._export.round(model, plan)
        metrics = _evaluate(trainer)
    if not trainer.args.should_save:
        return metrics
    if not is_half(plan.dtype) and is_half(base_model(model).dtype):  # the device may not hold twice the weights
        model.to("cpu", plan.dtype).load_adapter(folder, model.active_adapter, torch_device="cpu")
    trainer.model = model.unload() if merges_early else model.merge_and_unload()
    trainer.is_deepspeed_enabled = False
    trainer.save_model()
    return metrics


def _reloaded_base(trainer: Recording) -> Any:
    """Whole and unquantised, on the CPU, and in half precision if it was trained or stored so."""
    base = base_model(trainer.model)
    options = {**trainer.args.model_init_kwargs, "trust_remote_code": trainer.args.trust_remote_code}
    options.pop("quantization_config", None)
    if options.get("dtype") in (None, "float32"):
        options["dtype"] = "auto"
    model_class = next(kind for kind in type(base).__mro__ if not issubclass(kind, FSDPModule))
    with loading_whole():
        return model_class.from_pretrained(base.name_or_path, **options)  # type: ignore[attr-defined]


def _summary(metrics: dict[str, Any], history: History) -> str:
    at_start = next((entry for entry in history if entry["step"] == 0 and "eval_loss" in entry), {})

    def change(name: str, form: str, before: float | None) -> str:
        return f"{metrics[name]:{form}}" if before is None else f"{before:{form}} before, {metrics[name]:{form}} after"

    if "eval_accuracy" in metrics:
        return f"Held-out accuracy: {change('eval_accuracy', '.1%', at_start.get('eval_accuracy'))}"
    if "eval_preference_accuracy" in metrics:
        before = metrics["eval_reference_preference_accuracy"]
        return f"Held-out preference accuracy: {change('eval_preference_accuracy', '.1%', before)}"
    accuracy = metrics.get("eval_rewards/accuracies")
    agreement = "" if accuracy is None else f"; {accuracy:.1%} of the rewards have their label's sign"
    return f"Held-out loss: {change('eval_loss', '.4f', at_start.get('eval_loss'))}{agreement}"
