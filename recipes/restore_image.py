"""Denoise, deblur or inpaint an image file, with a diffusion model as the prior.

python recipes/restore_image.py    # a small demo, into runs/restore_image
python recipes/restore_image.py --image photo.jpg --noise 0.05
python recipes/restore_image.py --image photo.jpg --blur 1.5
python recipes/restore_image.py --image photo.jpg --mask scratches.png
"""

from hf_optim.scripts import launch, parse_recipe
from hf_optim.tasks import RestoreArguments, restore_image

ARGUMENTS = (RestoreArguments,)


def main(argv: list[str]) -> None:
    (args,) = parse_recipe(argv, "restore_image", ARGUMENTS)
    print(restore_image(args))


if __name__ == "__main__":
    launch(main)
