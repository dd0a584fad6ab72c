import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image, ImageCms
from torch.testing import assert_close

from hf_optim.solvers.denoiser_map import Blur, DiffusionDenoiser
from hf_optim.tasks import image_prior as prior
from hf_optim.tasks import image_restoration as tasks
from hf_optim.tasks.image_files import Picture, read_picture
from hf_optim.tasks.image_restoration import RestoreArguments, demo_problem, psnr

COLOURS = np.random.default_rng(0).integers(0, 256, (10, 13, 3), dtype=np.uint8)
GREY = COLOURS[..., 0]
HOLE = np.zeros((10, 13), bool)
HOLE[2:4, 1:3] = True


def save_model(folder, channels=3, flat=False, **options):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = UNet2DModel(8, channels, channels, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    unet.save_pretrained(folder if flat else folder / "unet", **options)
    DDPMScheduler().save_pretrained(folder if flat else folder / "scheduler")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("ddpm"))


@pytest.fixture
def restore(hf_optim, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(COLOURS).save("photo.png")
    Image.fromarray(HOLE).save("mask.png")
    return lambda flags, model=model: hf_optim(
        "restore_image", "--model_name_or_path", model, "--output_dir", "out", "--max_evaluations", 2, *flags.split()
    )


def pixels(file):
    with Image.open(file) as image:
        return np.array(image)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
@torch.no_grad()
def test_the_adapter_agrees_with_the_scheduler_of_diffusers(model, prediction_type):
    unet, _ = prior.load_model(str(model))
    scheduler, noisy = DDPMScheduler(prediction_type=prediction_type, clip_sample=False), torch.randn(2, 3, 8, 8)
    expected = scheduler.step(unet(noisy, 200).sample, 200, noisy).pred_original_sample
    alpha, denoiser = scheduler.alphas_cumprod[200].item(), DiffusionDenoiser(unet, scheduler)
    assert_close(denoiser(noisy / alpha**0.5, (1 / alpha - 1) ** 0.5), expected)
    times = []
    unet.time_proj.register_forward_pre_hook(lambda module, inputs: times.append(inputs[0][0].item()))
    denoiser(noisy, 0.012)
    assert 0.3 < times[0] < 0.7


@pytest.mark.parametrize("task", ["denoise", "deblur", "inpaint"])
def test_the_demo_runs(restore, task):
    assert "PSNR went from" in restore(f"--task {task}")
    assert pixels(f"out/demo_{task}.png").shape == pixels(f"out/demo_{task}_input.png").shape == (32, 32, 3)


@pytest.mark.parametrize(("values", "ending"), [(COLOURS, "png"), (GREY.astype(np.float32) / 255, "tiff")])
def test_a_result_is_not_replaced_by_another_runs(restore, values, ending):
    Path("other").mkdir()
    for name, cells in ((f"a.{ending}", values), (f"other/a.{ending}", values[::-1])):
        Image.fromarray(cells).save(name)
    restore(f"--image a.{ending}")
    first = (file := Path(f"out/a_denoise.{ending}")).read_bytes()
    for flags in (f"--image other/a.{ending}", f"--image a.{ending} --noise 0.2"):
        with pytest.raises(SystemExit, match="overwrite_output_dir"):
            restore(flags)
    assert "Saved" in restore("--image photo.png") and "Done before" in restore(f"--image a.{ending}")
    assert file.read_bytes() == first
    restore(f"--image other/a.{ending} --overwrite_output_dir")
    assert file.read_bytes() != first


@pytest.mark.real_models
def test_the_default_demo_gains_five_decibels(hf_optim, tmp_path):
    words = hf_optim("restore_image", "--output_dir", tmp_path).split("PSNR went from")[1].split()
    assert float(words[3]) > float(words[0]) + 5


def test_denoising_is_averaging_on_the_models_scale(restore, model, cache_dir):
    Path("run.yaml").write_text("image: photo.png\nnoise: 0.1\n")
    assert "Saved out/photo_denoise.png" in restore("--config run.yaml")
    denoiser, y = (
        DiffusionDenoiser(*prior.load_model(str(model))),
        torch.tensor(COLOURS).permute(2, 0, 1) / 127.5 - 1,
    )
    expected = denoiser((denoiser(y, 0.2) + y) / 2, 0.2 / 2**0.5).clamp(-1, 1).permute(1, 2, 0) * 127.5 + 127.5
    np.testing.assert_allclose(pixels("out/photo_denoise.png"), expected, atol=0.501)
    assert not list(cache_dir.rglob("*.safetensors"))


def test_inpainting_changes_only_the_holes_whatever_they_held(restore):
    restore("--image photo.png --mask mask.png")
    first = pixels("out/photo_inpaint.png")
    assert np.array_equal((first != COLOURS).any(2), HOLE)
    Image.fromarray(np.dstack([COLOURS, np.full_like(GREY, 255)]) * ~HOLE[..., None]).save("cut.png")
    restore("--image cut.png --task inpaint")
    assert np.array_equal(pixels("out/cut_inpaint.png"), np.dstack([first, np.full_like(GREY, 255)]))


def test_a_kernel_file_acts_like_the_blur_that_it_shows(restore):
    line = np.exp(-(np.arange(-4.0, 5) ** 2) / 2)
    Image.fromarray(np.outer(line, line).astype(np.float32) * 900).save("kernel.tiff")
    restore("--image photo.png --blur 1 --noise 0.01")
    expected = pixels("out/photo_deblur.png").astype(int)
    restore("--image photo.png --kernel kernel.tiff --noise 0.01 --overwrite_output_dir")
    assert np.abs(pixels("out/photo_deblur.png") - expected).max() <= 1 < np.abs(expected - COLOURS).mean()


def test_deblurring_undoes_a_blur_under_a_flat_prior():
    def flat(z, sigma):
        return z

    flat.min_sigma = 0.01
    original = demo_problem(RestoreArguments())[1]
    blurred = Picture(Blur.gaussian(1)(original))
    restored = tasks.Problem(blurred, "deblur", 0.0, 20, blur=Blur.gaussian(1)).solve(flat, 0)
    assert psnr(restored.pixels, original) > psnr(blurred.pixels, original) + 3


@pytest.mark.parametrize(
    ("mode", "suffix", "result"),
    [
        ("1", "png", "L"),
        ("L", "bmp", "L"),
        ("LA", "png", "LA"),
        ("P", "gif", "RGB"),
        ("RGB", "jpg", "RGB"),
        ("RGBA", "png", "RGBA"),
        ("CMYK", "tiff", "RGB"),
        ("YCbCr", "im", "RGB"),
        ("LAB", "tiff", "RGB"),
    ],
)
def test_each_mode_survives_reading_and_writing(mode, suffix, result, tmp_path):
    source = Image.fromarray(np.dstack([COLOURS, GREY]) if mode.endswith("A") else COLOURS)
    source.convert(mode).save(file := tmp_path / f"in.{suffix}")
    read_picture(file).save(tmp_path / "out.png")
    with Image.open(file) as image:
        assert np.array_equal(pixels(tmp_path / "out.png"), np.array(image.convert(result)))


@pytest.mark.parametrize(("dtype", "scale"), [("<u2", 257), (">u2", 257), ("<i4", -1000), ("<f4", 1 / 255), ("<f4", 9)])
def test_deep_grey_keeps_its_depth(dtype, scale, tmp_path):
    values = (GREY.astype(float) * scale).astype(dtype)
    Image.fromarray(values).save(tmp_path / "in.tiff")
    picture = read_picture(tmp_path / "in.tiff")
    assert -1 <= picture.pixels.min() < -0.9 < 0.9 < picture.pixels.max() <= 1
    picture.save(file := tmp_path / f"out{picture.suffix}")
    np.testing.assert_allclose(pixels(file), values, atol=1e-6 * np.abs(values).max())


def test_orientation_profile_and_a_palettes_transparency_are_kept(tmp_path):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    image = Image.fromarray(COLOURS).quantize(4)
    image.save(tmp_path / "in.png", exif=exif, icc_profile=profile, transparency=0)
    read_picture(tmp_path / "in.png").save(tmp_path / "out.png")
    assert np.array_equal(pixels(tmp_path / "out.png")[..., 3] == 0, np.rot90(np.array(image) == 0, -1))
    assert read_picture(tmp_path / "out.png").profile == profile


def test_grey_and_colour_meet_either_model(restore, tmp_path):
    Image.fromarray(GREY[:1, :2]).save("grey.png")
    restore("--image grey.png --noise 0.1")
    restore("--image photo.png", model=save_model(tmp_path / "grey", channels=1, flat=True))
    assert (pixels("out/grey_denoise.png").shape, pixels("out/photo_denoise.png").shape) == ((1, 2), COLOURS.shape)

    # Under a prior of grey images, the brightness is the mean of three readings.
    def ideal(z, sigma):
        return z.mean(0).expand_as(z) / (1 + sigma**2 / 3)

    ideal.min_sigma = 0
    assert prior.AnyChannels(ideal, 3)(torch.ones(1, 1, 1), 0.5).item() == pytest.approx(1 / (1 + 0.5**2))


def test_the_noise_estimate_sees_past_edges():
    scene = torch.linspace(-1, 0, 64).expand(3, 64, 64) + (torch.arange(64)[:, None] > 20)
    noise = torch.randn(scene.shape, generator=torch.Generator().manual_seed(0))
    assert tasks.estimate_noise(scene + 0.1 * noise) == pytest.approx(0.1, rel=0.05)


def test_a_killed_run_repeats_no_finished_pass(restore, monkeypatch):
    flags, calls, call = "--image photo.png --blur 1 --max_evaluations 4", [], DiffusionDenoiser.__call__
    restore(flags)
    expected = pixels(Path("out/photo_deblur.png").rename("unbroken.png"))

    def dying(self, z, sigma):
        calls.append(sigma)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return call(self, z, sigma)

    monkeypatch.setattr(DiffusionDenoiser, "__call__", dying)
    with pytest.raises(KeyboardInterrupt):
        restore(flags)
    restore(flags)
    assert len(calls) == 5 and np.array_equal(pixels("out/photo_deblur.png"), expected)


def test_pickles_and_latent_models_are_refused(restore, tmp_path):
    folder = save_model(tmp_path / "old", safe_serialization=False)
    with pytest.raises(SystemExit, match="pickled weights are not loaded"):
        restore("", model=folder)
    (folder / "model_index.json").write_text(json.dumps({"vqvae": ["diffusers", "VQModel"]}))
    with pytest.raises(SystemExit, match="latent diffusion"):
        restore("", model=folder)
    with pytest.raises(SystemExit, match="no UNet2DModel"):
        restore("", model=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image none.png", "does not exist"),
        ("--image cut.png", "Cannot read cut.png"),
        ("--image film.gif", "2 frames"),
        ("--image photo.png --noise 25", "share of the range"),
        ("--image black.png", "below the model's least level"),
        ("--image photo.png --task deblur", "give the blur's width"),
        ("--image photo.png --task inpaint", "give a `mask`"),
        ("--image photo.png --task denoise --blur 1", "belongs to the task deblur"),
        ("--image photo.png --blur 1 --mask mask.png", "only one of"),
        ("--image photo.png --mask black.png", "The mask is 5 × 4 pixels, but the image 13 × 10"),
        ("--image black.png --mask black.png", "marks no pixel"),
        ("--image photo.png --kernel black.png", "bright on black"),
    ],
)
def test_bad_input_gets_one_message(restore, flags, message):
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:200])
    Image.fromarray(COLOURS).save("film.gif", save_all=True, append_images=[Image.fromarray(~COLOURS)])
    Image.new("L", (5, 4)).save("black.png")
    with pytest.raises(SystemExit, match=message):
        restore(flags)


def test_a_kernel_that_is_dark_on_white_is_refused(tmp_path):
    streak = np.zeros((5, 5), np.uint8)
    streak[2, 1:4] = 255
    args = RestoreArguments(kernel=str(tmp_path / "kernel.png"))
    for fine in (streak, np.full_like(streak, 255)):
        Image.fromarray(fine).save(args.kernel)
        assert demo_problem(args)[0].blur is not None
    Image.fromarray(255 - streak).save(args.kernel)
    with pytest.raises(ValueError, match="Invert it"):
        demo_problem(args)


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(ValueError, match="no `model_revision`"):
        RestoreArguments(model_name_or_path=str(tmp_path), model_revision="main")
