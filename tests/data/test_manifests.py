"""Lists that name annotations beside their images, as the SegPAR paper's do."""

from pathlib import Path

import pytest

from segguard import InputError
from segguard.config.data import DataSettings
from segguard.data.discovery import find_sample_files
from segguard.data.layouts import resolve_layout

CITYSCAPES = [
    "leftImg8bit/val/ulm/{}_leftImg8bit.png",
    "gtFine/val/ulm/{}_gtFine_labelIds.png",
    "gtFine/val/ulm/{}_gtFine_labelTrainIds.png",
]
PATTERNS = {
    "cityscapes": CITYSCAPES,
    "ade20k": ["annotations/validation/{}.png", "images/validation/{}.jpg"],
    "voc": ["JPEGImages/{}.jpg", "SegmentationClass/{}.png"],
}
STEMS = ["ulm_01", "ulm_02", "ulm_03"]


def create_files(layout):
    for path in (Path(pattern.format(stem)) for pattern in PATTERNS[layout] for stem in STEMS):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def find_stems(layout, lines=None):
    if lines:
        Path("manifest.txt").write_text("\n".join(["# Relative paths", *lines]))
    settings = DataSettings(format=layout, root=str(Path.cwd()), list="manifest.txt" if lines else None)
    return [files.image.name[:6] for files in find_sample_files(resolve_layout(settings))]


@pytest.mark.parametrize("layout", PATTERNS)
def test_manifest_selects_its_images_and_skips_their_masks(layout):
    create_files(layout)
    lines = [pattern.format(stem) for pattern in PATTERNS[layout] for stem in STEMS[::2]]
    assert find_stems(layout, lines) == STEMS[::2]


def test_mask_of_an_unlisted_image_is_rejected():
    create_files("cityscapes")
    with pytest.raises(InputError, match=r"manifest.txt:3: .*ulm_02"):
        find_stems("cityscapes", [CITYSCAPES[0].format("ulm_01"), CITYSCAPES[1].format("ulm_02")])


def test_voc_without_split_lists_loads_every_image():
    create_files("voc")
    assert find_stems("voc") == STEMS
    Path("ImageSets/Segmentation").mkdir(parents=True)
    with pytest.raises(InputError, match=r"val\.txt"):
        find_stems("voc")
