import numpy as np
import pytest
from PIL import Image, ImageOps

from segguard import InputError
from tests.support.sample_files import IMAGE, LABELS, PALETTE, load_samples, save_image, write_sample

OTHER_COLORS = [(0, 0, 255), (255, 0, 0), (0, 255, 0)]
OTHER_MAP = {"#0000ff": 0, "#ff0000": 1, "#00ff00": 2}
GRAYS = [(0, 0, 0), (1, 1, 1), (2, 2, 2)]


def create_reordered_palette_mask(colors, order):
    """Return a palette mask that shows `colors[LABELS]`, with class `order[i]` at index i."""
    mask = Image.fromarray(np.argsort(order).astype(np.uint8)[LABELS])
    mask.putpalette(np.array(colors)[order].ravel().tolist())
    return mask


def are_labels_correct(**settings):
    return all(np.array_equal(labels, LABELS) for _, labels in load_samples(**settings).values())


@pytest.mark.parametrize(("colors", "label_map"), [(PALETTE, {}), (OTHER_COLORS, OTHER_MAP), (GRAYS, {})])
def test_differing_palettes_are_read_by_color(colors, label_map):
    write_sample("a", mask=create_reordered_palette_mask(colors, [0, 1, 2]))
    write_sample("b", mask=create_reordered_palette_mask(colors, [2, 0, 1]))
    write_sample("c", mask=np.array(colors, np.uint8)[LABELS])
    assert are_labels_correct(label_map=label_map)


def test_differing_palettes_of_unknown_colors_require_palette_masks():
    write_sample("a", mask=create_reordered_palette_mask(OTHER_COLORS, [0, 1, 2]))
    assert are_labels_correct()
    write_sample("b", mask=create_reordered_palette_mask(OTHER_COLORS[::-1], [0, 1, 2]))
    with pytest.raises(InputError, match="palette_masks: indices"):
        load_samples()
    assert are_labels_correct(palette_masks="indices")


def test_label_map_colors_apply_to_a_shared_palette():
    write_sample(mask=create_reordered_palette_mask(OTHER_COLORS, [2, 0, 1]))
    assert are_labels_correct(label_map=OTHER_MAP)


@pytest.mark.parametrize("colors", [PALETTE, GRAYS])
def test_indices_that_conflict_with_known_colors_are_rejected(colors):
    write_sample(mask=create_reordered_palette_mask(colors, [2, 0, 1]))
    with pytest.raises(InputError, match="palette_masks: indices or colours"):
        load_samples()
    assert are_labels_correct(palette_masks="colours")


def test_binary_palette_is_read_by_index():
    mask = Image.fromarray(LABELS % 2)
    mask.putpalette([0, 0, 0, 255, 255, 255])
    write_sample(mask=mask)
    assert np.array_equal(load_samples(classes=["no", "yes"])["a.png"][1], LABELS % 2)


def test_grays_can_be_mapped_as_colors():
    write_sample(mask=np.array([*GRAYS[:2], (255, 255, 255)], np.uint8)[LABELS])
    assert are_labels_correct(label_map={"#ffffff": 2})


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("extension", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_size_preserving_orientation_requires_exif_orientation(orientation, extension):
    name, side = f"a.{extension}", len(IMAGE)
    save_image(f"images/{name}", IMAGE[:, :side], exif=create_exif(orientation))
    save_image("labels/a.png", LABELS[:, :side])
    with pytest.raises(InputError, match="exif_orientation: apply"):
        load_samples()
    with Image.open(f"images/{name}") as stored:
        for setting, expected in (("ignore", stored), ("apply", ImageOps.exif_transpose(stored))):
            assert np.abs(load_samples(exif_orientation=setting)[name][0] - np.asarray(expected, int)).mean() < 1
    assert list(load_samples(ground_truth="prediction")) == [name]


def test_unsupported_orientations_are_rejected():
    save_image("images/a.tif", IMAGE)
    save_image("labels/a.png", LABELS, exif=create_exif(3))
    with pytest.raises(InputError, match="the mask has an EXIF orientation"):
        load_samples()
    save_image("images/a.tif", IMAGE, exif=create_exif(3))
    with pytest.raises(InputError, match="cannot be ignored"):
        load_samples(exif_orientation="ignore")
