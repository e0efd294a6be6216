import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from segguard import InputError, RunError
from segguard.config.data import DataSettings
from segguard.data import open_dataset
from segguard.data.io import read_instances
from segguard.data.layouts import CITYSCAPES_CLASSES, VOC_CLASSES
from tests.support import toys
from tests.support.sample_files import IMAGE, LABELS, PALETTE, load_samples, save_image, write_sample


def create_palette_mask():
    image = Image.fromarray(LABELS)
    image.putpalette(np.ravel(PALETTE).tolist())
    return image


@pytest.mark.parametrize(
    "mask",
    [
        create_palette_mask(),
        np.dstack([LABELS] * 3),
        np.dstack([LABELS, np.full_like(LABELS, 255)]),
        np.array(PALETTE, np.uint8)[LABELS],
        Image.fromarray(np.array(PALETTE, np.uint8)[LABELS]).convert("RGBA"),
        LABELS.astype(np.uint16),
    ],
    ids=["palette", "equal channels", "alpha", "colors", "rgba colors", "16-bit"],
)
def test_all_mask_encodings_give_equal_labels(mask):
    write_sample(mask=mask)
    assert np.array_equal(load_samples()["a.png"][1], LABELS)


def test_gray_mask_in_a_color_data_set_is_mapped_by_palette():
    write_sample("a", mask=np.array(PALETTE, np.uint8)[LABELS])
    write_sample("b", mask=np.zeros_like(IMAGE))
    assert (load_samples()["b.png"][1] == 1).all()


def test_unknown_color_is_reported_and_can_be_mapped():
    write_sample(mask=np.array([*PALETTE[:2], (1, 2, 3)], np.uint8)[LABELS])
    with pytest.raises(InputError, match=r"a.png: the color \(1, 2, 3\)"):
        load_samples()
    assert np.array_equal(load_samples(label_map={"#010203": "Person"})["a.png"][1], LABELS)


def test_16_bit_mask_values_are_not_truncated():
    write_sample(mask=np.array([3, 300, 65535], np.uint16)[LABELS])
    labels = load_samples(classes=list(map(str, range(301))), ignore_index=65535)["a.png"][1]
    assert np.array_equal(labels, np.array([3, 300, -1])[LABELS])


def test_binary_mask_of_0_and_255_requires_label_map():
    write_sample(mask=255 * (LABELS == 2).astype(np.uint8))
    with pytest.raises(InputError, match=r"label_map: \{255: 1\}"):
        load_samples(classes=["other", "person"])
    assert np.array_equal(load_samples(classes=["other", "person"], label_map={255: 1})["a.png"][1], LABELS == 2)


def test_1_bit_mask_reads_as_0_and_1():
    write_sample(mask=LABELS == 2)
    assert np.array_equal(load_samples(classes=["other", "person"])["a.png"][1], LABELS == 2)


def test_cityscapes_label_ids_are_mapped_and_rejected_in_other_layouts():
    raw = np.resize(np.array([7, 24, 26, 33, 4], np.uint8), LABELS.shape)
    save_image("leftImg8bit/val/ulm/ulm_1_leftImg8bit.png", IMAGE)
    save_image("gtFine/val/ulm/ulm_1_gtFine_labelIds.png", raw)
    save_image("gtFine/val/ulm/ulm_1_gtFine_color.png", IMAGE)
    labels = load_samples(CITYSCAPES_CLASSES, format="cityscapes")["ulm/ulm_1_leftImg8bit.png"][1]
    assert labels[0, :5].tolist() == [0, 11, 13, 18, -1]
    save_image("gtFine/val/ulm/ulm_1_gtFine_labelTrainIds.png", labels.astype(np.uint8))
    assert np.array_equal(load_samples(CITYSCAPES_CLASSES, format="cityscapes")["ulm/ulm_1_leftImg8bit.png"][1], labels)
    with pytest.raises(InputError, match="usual order"):
        load_samples(CITYSCAPES_CLASSES[::-1], format="cityscapes")
    write_sample(mask=raw)
    with pytest.raises(InputError, match=r"a\.png: the mask contains 24, 26, 33.*label_map: cityscapes"):
        load_samples(CITYSCAPES_CLASSES)
    assert np.array_equal(load_samples(CITYSCAPES_CLASSES, label_map="cityscapes")["a.png"][1], labels)
    assert load_samples(CITYSCAPES_CLASSES[::-1], label_map="cityscapes")["a.png"][1][0, :2].tolist() == [18, 7]
    with pytest.raises(InputError, match="label_map: cityscapes"):
        load_samples(CITYSCAPES_CLASSES, label_suffix="_gtFine_labelIds.png")


@pytest.mark.parametrize("setting", [{}, {"reduce_zero_label": True}])
def test_ade20k_shifts_labels_once_and_warns_of_an_empty_last_class(setting):
    save_image("images/validation/a.jpg", IMAGE)
    save_image("annotations/validation/a.png", LABELS)
    dataset = open_dataset(DataSettings(root=".", format="ade20k", **setting), tuple(toys.CLASSES), None, 0)
    assert np.array_equal(dataset.load_sample(dataset.samples[0])[1], LABELS.astype(int) - 1)
    assert "'person', is empty" in dataset.warnings[0]


def test_voc_loads_only_listed_images():
    for name in "ab":
        save_image(f"JPEGImages/{name}.jpg", IMAGE)
    save_image("SegmentationClass/b.png", create_palette_mask())
    Path("ImageSets/Segmentation").mkdir(parents=True)
    Path("ImageSets/Segmentation/val.txt").write_text("b\n")
    assert list(load_samples(VOC_CLASSES, format="voc")) == ["b.jpg"]


@pytest.mark.parametrize(
    "line",
    [
        "x/b",
        "x/b_rgb.png",
        "x\\b_rgb.png",
        "./rgb/x/b_rgb.png gt/x/b_gt.png",
        " x/b ",
        '"x/b"',
        "x/b,1",
        "x/b;;",
        "x/b\t1",
    ],
)
def test_custom_directories_suffixes_and_list_files(line):
    for name in ("a", "x/b"):
        save_image(f"rgb/{name}_rgb.png", IMAGE)
        save_image(f"gt/{name}_gt.png", LABELS)
    Path("list.txt").write_bytes(f"{line}\r\n\r\n{line}".encode("utf-8-sig"))
    layout = {"images": "rgb", "labels": "gt", "image_suffix": "_rgb.png", "label_suffix": "_gt", "list": "list.txt"}
    assert list(load_samples(**layout)) == ["x/b_rgb.png"]


@pytest.mark.parametrize(("line", "message"), [("a copy.png", "1: there is no image 'a copy.png'"), ("", "is empty")])
def test_invalid_list_file_is_rejected(line, message):
    write_sample()
    Path("list.txt").write_text(line)
    with pytest.raises(InputError, match=message):
        load_samples(list="list.txt")


@pytest.mark.parametrize(
    ("image", "mask", "layout"),
    [
        ("a.png", "a_gt.png", {"images": ".", "labels": ".", "label_suffix": "_gt"}),
        ("rgb/a.png", "a.png", {"images": "rgb", "labels": "."}),
        ("a.png", "gt/a.png", {"images": ".", "labels": "gt"}),
    ],
)
def test_images_and_masks_may_share_a_directory(image, mask, layout):
    save_image(image, IMAGE), save_image(mask, LABELS)
    assert np.array_equal(load_samples(**layout)["a.png"][1], LABELS)


def test_unpaired_masks_are_allowed_with_a_list_file():
    write_sample()
    save_image("labels/b.png", LABELS)
    Path("list.txt").write_text("a")
    assert list(load_samples(list="list.txt")) == list(load_samples(ground_truth="prediction")) == ["a.png"]


def test_split_defaults_to_validation():
    write_sample("train/a")
    write_sample("val/b")
    assert (list(load_samples()), list(load_samples(split="train"))) == (["b.png"], ["a.png"])


def test_hidden_files_unicode_names_and_image_modes():
    save_image(f"images/{unicodedata.normalize('NFD', 'deep/café 1')}.PNG", Image.fromarray(IMAGE).convert("RGBA"))
    save_image("labels/deep/café 1.png", LABELS)
    write_sample("grey", image=IMAGE[..., 0])
    for name in (".DS_Store", "._grey.png", "Thumbs.db"):
        Path("images", name).write_bytes(b"\0")
    samples = load_samples()
    assert list(samples) == ["deep/café 1.PNG", "grey.png"]
    assert np.array_equal(samples["deep/café 1.PNG"][0], IMAGE)
    assert np.array_equal(samples["grey.png"][0], IMAGE[..., [0, 0, 0]])


def test_exif_rotation_matches_mmseg():
    import mmcv

    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("images/a.JPG", np.rot90(IMAGE), format="JPEG", exif=exif)
    save_image("labels/a.png", LABELS)
    assert np.array_equal(load_samples()["a.JPG"][0], mmcv.imfrombytes(Path("images/a.JPG").read_bytes())[..., ::-1])
    save_image("labels/a.png", np.rot90(LABELS))
    with pytest.raises(InputError, match=r"48×40 .* is 40×48.*exif_orientation: ignore"):
        load_samples()


def truncate_file(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-60])


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (lambda: save_image("images/b.png", IMAGE), r"b\.png: it has no mask"),
        (lambda: save_image("labels/b.png", LABELS), r"b\.png: its image is missing .*1 of 2"),
        (lambda: save_image("labels/city/b.png", LABELS), r"city/b\.png: its image is missing"),
        (lambda: Path("labels/a.png").rename("labels/a_gt.png"), r"set data\.label_suffix: _gt\.png"),
        (lambda: Path("labels/a.png").rename("labels/a.jpg"), "a.jpg is not in a format for masks"),
        (lambda: Path("images/a.png").rename("images/a_rgb.png"), r"image_suffix: _rgb\.png and data\.label_suffix"),
        (lambda: Path("labels").rename("JPEGImages"), "data.format: voc"),
        (lambda: Path("images/a.png").write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda: save_image("labels/a.png", LABELS + 1), "ignore_index: 3.*reduce_zero_label: true"),
        (
            lambda: save_image("labels/a.png", np.resize(np.arange(99, dtype=np.uint8), LABELS.shape)),
            "nearest-neighbor",
        ),
        (lambda: save_image("labels/a.png", np.dstack([0 * IMAGE, LABELS])), "alpha channel alone"),
        (
            lambda: save_image("labels/a.png", LABELS, save_all=True, append_images=[Image.fromarray(LABELS + 1)]),
            "pages",
        ),
        (lambda: save_image("images/a.jpg", IMAGE), "same name"),
        (lambda: truncate_file("images/a.png"), r"a\.png: not a readable"),
        (lambda: truncate_file("labels/a.png"), r"a\.png: not a readable"),
        (lambda: (save_image("images/a.png", IMAGE, format="JPEG"), truncate_file("images/a.png")), "not a readable"),
        (lambda: save_image("labels/a.png", LABELS, format="JPEG"), "JPEG blurs"),
        (lambda: Path("images/a.png").unlink(), "no images"),
        (lambda: Path("labels").rename("masks"), "ground_truth: prediction"),
        (lambda: save_image("labels/a.png", np.full_like(LABELS, 255)), "every pixel"),
        (lambda: save_image("images/a.png", Image.new("1", (9000, 9000))), "at most 64,000,000 pixels"),
    ],
)
def test_invalid_data_set_is_rejected_with_its_cause(corrupt_files, message):
    write_sample()
    corrupt_files()
    with pytest.raises(InputError, match=message):
        load_samples()


def test_subset_is_seeded_and_covers_a_rare_class():
    for index in range(12):
        write_sample(str(index), mask=LABELS if index == 7 else LABELS % 2)
    samples = [tuple(load_samples(seed=seed, sample=3)) for seed in (0, 0, 1, 2)]
    assert samples[0] == samples[1] and len(set(samples)) > 1
    assert all(len(sample) == 3 and "7.png" in sample for sample in samples)


def test_file_change_during_a_run_is_detected():
    write_sample()
    dataset = open_dataset(DataSettings(root="."), tuple(toys.CLASSES), None, 0)
    write_sample(image=IMAGE // 2)
    with pytest.raises(RunError, match="changed during the run"):
        dataset.load_sample(dataset.samples[0])


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_tiff_band_tagged_as_alpha_does_not_change_the_colors(mode):
    expected = Image.fromarray(IMAGE).convert(mode[:-1])
    image = expected.copy()
    image.putalpha(90)
    save_image("images/a.tif", image)
    save_image("labels/a.png", LABELS)
    assert np.array_equal(load_samples()["a.tif"][0], expected.convert("RGB"))


def test_negative_ignore_index():
    mask = np.where(LABELS == 0, -1, LABELS.astype(np.int32))
    save_image("images/a.png", IMAGE)
    save_image("labels/a.tif", mask)
    assert np.array_equal(load_samples(ignore_index=-1)["a.png"][1], mask)
    with pytest.raises(InputError, match="ignore_index: -1"):
        load_samples()


def test_mask_that_was_once_jpeg_is_rejected_with_that_cause():
    save_image("mask.jpg", 255 * (LABELS == 2).astype(np.uint8), quality=95)
    write_sample(mask=Image.open("mask.jpg"))
    with pytest.raises(InputError, match="once saved as JPEG"):
        load_samples(toys.CLASSES[:2], label_map={255: 1})


@pytest.mark.parametrize(
    "line", ["images/0 (2).png labels/0 (2).png", "0 (2)", "0 (2) 1", "0 (2).png,mask.png", '"0 (2).png" x', "0 (2)\tx"]
)
def test_listed_name_with_a_space_never_selects_another_image(line):
    write_sample("0")
    Path("list.txt").write_text(line)
    with pytest.raises(InputError, match="there is no image"):
        load_samples(list="list.txt")
    write_sample("0 (2)")
    assert list(load_samples(list="list.txt")) == ["0 (2).png"]


@pytest.mark.parametrize("links", [{"x/loop": "."}, {"x/loop": "../.."}, {"x/to_y": "../y", "y/to_x": "../x"}])
def test_symlink_cycle_is_rejected(links):
    write_sample("x/a")
    write_sample("y/a")
    for link, target in links.items():
        Path("images", link).symlink_to(target)
    with pytest.raises(InputError, match="forms a cycle"):
        load_samples()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_instance_ids_from_one_are_not_cityscapes_ids(dtype):
    save_image("a_instanceIds.png", LABELS.astype(dtype))
    assert np.array_equal(read_instances(Path("a_instanceIds.png")), LABELS)
