"""Writing image and mask files into the current directory, and loading them as a data set."""

from pathlib import Path

from PIL import Image

from segguard.config.data import DataSettings
from segguard.data import open_dataset
from tests.support import toys

PALETTE = [(128, 128, 128), (0, 0, 0), (220, 20, 60)]
IMAGE, LABELS = toys.generate_scene(0)


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_sample(name="a", image=IMAGE, mask=LABELS):
    save_image(f"images/{name}.png", image)
    save_image(f"labels/{name}.png", mask)


def load_samples(classes=toys.CLASSES, seed=0, **settings):
    """Return the image and the labels of each sample, by name."""
    dataset = open_dataset(DataSettings(root=".", **settings), tuple(classes), PALETTE[: len(classes)], seed)
    return {sample.name: dataset[index] for index, sample in enumerate(dataset.samples)}
