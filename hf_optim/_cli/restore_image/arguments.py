"""The flags of `restore_image`."""

from dataclasses import dataclass
from pathlib import Path

from hf_optim._fields import option
from hf_optim._options import COUNT, DECAY_RATE, POSITIVE, Rule, one_of, optional

# The tasks, and the passes that each makes by default.
CALLS = {"denoise": 3, "deblur": 20, "inpaint": 20}
_TASK_OF = {"blur": "deblur", "kernel": "deblur", "mask": "inpaint"}
_TEXT = Rule(lambda value: isinstance(value, str), "text")
_NOISE = Rule(DECAY_RATE.holds, "a share of the range from black to white, such as 0.1 for 25 levels of 255")


@dataclass
class RestoreArguments:
    image: str | None = option(None, "The file to restore. Without one, a generated picture is damaged and restored.")
    task: str | None = option(None, "denoise, deblur or inpaint. By default, what the other options imply.")
    noise: float | None = option(
        None, "Its standard deviation, where black is 0 and white 1. By default estimated, or 0 for inpainting."
    )
    blur: float | None = option(None, "The standard deviation of a Gaussian blur, in pixels.")
    kernel: str | None = option(None, "Or a picture of the blur of one point, bright on black and centred.")
    mask: str | None = option(None, "An image that is bright where to inpaint. By default, the transparent pixels.")
    model_name_or_path: str = option("google/ddpm-cifar10-32", "An unconditional DDPM that works on pixels.")
    model_revision: str | None = option(None, "Its branch or commit on the Hub.")
    max_evaluations: int | None = option(None, "Passes over the image. By default 3 to denoise, and otherwise 20.")
    overlap: float = option(0.25, "The share of a tile that it has in common with the next.")
    batch_size: int | None = option(None, "Tiles at a time.")
    use_cpu: bool = option(False, "Even if there is an accelerator.")
    output_dir: str = option("runs/restore_image", "Receives IMAGE_TASK.png, or .tiff for 32 bits.")
    overwrite_output_dir: bool = option(False, "Replace another picture of that name.")

    def __post_init__(self) -> None:
        for name in ("image", "kernel", "mask", "model_name_or_path", "model_revision", "output_dir"):
            optional(_TEXT).check(name, getattr(self, name))
        rules = {"noise": _NOISE, "blur": POSITIVE, "max_evaluations": COUNT, "batch_size": COUNT}
        for name, rule in rules.items():
            if (value := getattr(self, name)) is not None:
                rule.check(name, value)
        DECAY_RATE.check("overlap", self.overlap)
        if self.model_revision is not None and Path(self.model_name_or_path).is_dir():
            raise ValueError(f"{self.model_name_or_path} is a folder, which has no `model_revision`. Leave it out.")
        given = [name for name in _TASK_OF if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"Give only one of `{given[0]}` and `{given[1]}`.")
        self.task = self.task or (_TASK_OF[given[0]] if given else "denoise")
        one_of(*CALLS).check("task", self.task)
        if given and _TASK_OF[given[0]] != self.task:
            raise ValueError(f"`{given[0]}` belongs to the task {_TASK_OF[given[0]]}, but `task` is {self.task}.")
        if self.task == "deblur" and self.image and not given:
            raise ValueError("To deblur, give the blur's width in pixels as `blur`, or a picture of it as `kernel`.")
