"""`hf-optim restore_image`: denoise, deblur or inpaint an image file, with a diffusion model as the prior."""

import glob
import os
from pathlib import Path
from typing import Any

import torch

from hf_optim._cli.common.arguments import parse_recipe
from hf_optim._cli.restore_image.arguments import RestoreArguments
from hf_optim._cli.restore_image.demo import demo_problem, psnr
from hf_optim._cli.restore_image.pictures import mark_of, read_picture
from hf_optim._cli.restore_image.prior import AnyChannels, Remembering, load_model, require_diffusers, run_key
from hf_optim._cli.restore_image.tasks import Problem, make_problem
from hf_optim.scoring._fingerprint import digest, digest_files
from hf_optim.solvers.denoiser_map import DiffusionDenoiser
from hf_optim.utils.folders import check_inputs, locked, occupied

_FORMAT_VERSION = 1


def main(argv: list[str]) -> None:
    (args,) = parse_recipe(argv, "restore_image", (RestoreArguments,))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("This recipe runs in one process. Start it with `python`, or with `--num_processes 1`.")
    require_diffusers()
    if args.image is None:
        problem, original = demo_problem(args)
    else:
        problem, original = make_problem(args, read_picture(Path(args.image))), None
    picture, folder = problem.picture, Path(args.output_dir)
    file = folder / f"{Path(args.image or 'demo').stem}_{problem.task}{picture.suffix}"
    files = [file] if original is None else [file, file.with_stem(f"{file.stem}_input")]
    check_inputs(folder, [args.image, args.kernel, args.mask], [glob.escape(each.name) for each in files])
    unet, scheduler = load_model(args.model_name_or_path, args.model_revision)
    mark = _mark(args, problem, run_key(unet, scheduler, picture.pixels, None))

    def is_done() -> bool:
        """A folder gathers the results of many images, so each file names the run that made it."""
        others = [each for each in files if each.exists() and mark_of(each) != mark]
        if others and not args.overwrite_output_dir:
            raise occupied(folder, "a picture that another run made", others)
        return not others and all(each.exists() for each in files)

    with locked(folder, is_done) as was_done:
        if was_done:
            print(f"Done before: {file}")
            return
        denoiser = _denoiser(args, unet, scheduler, picture.pixels, file)
        _, height, width = picture.pixels.shape
        passes = f"{problem.calls} pass{'es' * (problem.calls > 1)}"
        print(f"To {problem.task}: {width} × {height} pixels with noise {problem.noise / 2:.2g}, {passes}.")
        restored = problem.solve(denoiser, margin=int(torch.tensor(unet.config.sample_size or 32).max()) // 2)
        restored.save(file, mark)
        denoiser.forget()
        if original is not None:
            picture.save(files[1], mark)
            before, after = (psnr(each.pixels, original) for each in (picture, restored))
            print(f"PSNR went from {before:.1f} dB to {after:.1f} dB.")
    print(f"Saved {file}")


def _mark(args: RestoreArguments, problem: Problem, model_and_pixels: str) -> str:
    inputs = [name and digest_files([Path(name)]) for name in (args.image, args.kernel, args.mask)]
    settings = [problem.task, args.noise, problem.calls, args.blur, args.overlap]
    return f"hf_optim restore_image {_FORMAT_VERSION}:{digest([model_and_pixels, inputs, settings])}"


def _denoiser(args: RestoreArguments, unet: Any, scheduler: Any, pixels: torch.Tensor, file: Path) -> Remembering:
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    network = DiffusionDenoiser(unet.to(device or "cpu"), scheduler, overlap=args.overlap, batch_size=args.batch_size)
    key = run_key(unet, scheduler, pixels, [str(file.resolve()), args.overlap])
    return Remembering(AnyChannels(network, unet.config.in_channels), key)
