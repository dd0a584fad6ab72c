"""`hf-optim restore_image`: denoise, deblur or inpaint an image file, with a diffusion model as the prior."""

import os
from pathlib import Path
from tempfile import TemporaryFile

import torch

from hf_optim._cli.common.arguments import parse_recipe
from hf_optim._cli.restore_image.arguments import RestoreArguments
from hf_optim._cli.restore_image.demo import demo_problem, psnr
from hf_optim._cli.restore_image.pictures import read_picture
from hf_optim._cli.restore_image.prior import AnyChannels, Remembering, load_model, require_diffusers, run_key
from hf_optim._cli.restore_image.tasks import make_problem
from hf_optim.solvers.denoiser_map import DiffusionDenoiser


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
    folder.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=folder).close()  # fails now, rather than after the work
    file = folder / f"{Path(args.image or 'demo').stem}_{problem.task}{picture.suffix}"

    unet, scheduler = load_model(args.model_name_or_path, args.model_revision)
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    network = DiffusionDenoiser(unet.to(device or "cpu"), scheduler, overlap=args.overlap, batch_size=args.batch_size)
    key = run_key(unet, scheduler, picture.pixels, [str(file.resolve()), args.overlap])
    denoiser = Remembering(AnyChannels(network, unet.config.in_channels), key)

    _, height, width = picture.pixels.shape
    passes = f"{problem.calls} pass{'es' * (problem.calls > 1)}"
    print(f"To {problem.task}: {width} × {height} pixels with noise {problem.noise / 2:.2g}, {passes}.")
    restored = problem.solve(denoiser, margin=int(torch.tensor(unet.config.sample_size or 32).max()) // 2)
    restored.save(file)
    denoiser.forget()
    if original is not None:
        picture.save(file.with_stem(f"{file.stem}_input"))
        print(f"PSNR went from {psnr(picture.pixels, original):.1f} dB to {psnr(restored.pixels, original):.1f} dB.")
    print(f"Saved {file}")
