"""COCO JSON, YOLO polygons, BDD100K's directories and masks with a no-data value."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pydantic import ValidationError

from segguard import InputError
from segguard.config.data import DataSettings
from segguard.data import open_dataset
from segguard.data.layouts import CITYSCAPES_CLASSES, detect_layout
from tests.support import toys
from tests.support.sample_files import IMAGE, LABELS, load_samples, save_image

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # raised inside pycocotools

CLASSES = ("background", "car", "traffic light")
HEIGHT, WIDTH = LABELS.shape
CATEGORIES = [{"id": 3, "name": "Traffic_Light"}, {"id": 700000, "name": "car"}, {"id": 0, "name": "unused"}]
BOX = [[4, 6, 20, 6, 20, 30, 4, 30]]
RUN_LENGTHS = {"size": [HEIGHT, WIDTH], "counts": [2 * HEIGHT, 3 * HEIGHT, (WIDTH - 5) * HEIGHT]}


def open_shapes(data_format, classes=CLASSES, **settings):
    return open_dataset(DataSettings(format=data_format, root=".", **settings), classes, None, 0)


def write_coco(*annotations, path="val.json", image_directory=".", file_name="a.png", image_size=(HEIGHT, WIDTH)):
    save_image(Path(image_directory, "a.png"), IMAGE)
    defaults = {"image_id": 9, "category_id": 700000, "iscrowd": 0, "segmentation": BOX}
    content = {
        "images": [{"id": 9, "file_name": file_name, "height": image_size[0], "width": image_size[1]}],
        "categories": CATEGORIES,
        "annotations": [{"id": index} | defaults | annotation for index, annotation in enumerate(annotations)],
    }
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content))


def generate_segmentation(generator, encoding):
    if encoding == "polygons":
        return [generator.uniform(-3, WIDTH, 2 * generator.integers(3, 8)).tolist() for _ in range(2)]
    mask = np.asfortranarray(generator.random((HEIGHT, WIDTH)) < 0.3, np.uint8)
    if encoding == "compressed":
        return {"size": [HEIGHT, WIDTH], "counts": coco_mask.encode(mask)["counts"].decode()}
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *edges, mask.size]).tolist()}


@pytest.mark.parametrize("encoding", ["polygons", "compressed", "uncompressed"])
def test_coco_labels_match_pycocotools(encoding):
    generator = np.random.default_rng(0)
    for _ in range(10):
        write_coco({"segmentation": generate_segmentation(generator, encoding), "category_id": 3})
        reference = COCO("val.json")
        assert np.array_equal(open_shapes("coco")[0][1], 2 * reference.annToMask(reference.anns[0]))


@pytest.mark.parametrize("step", [1, -1])
def test_smaller_shape_covers_larger_one_and_crowd_is_no_instance(step):
    annotations = [
        {},
        {"segmentation": [[20, 6, 30, 6, 30, 30, 20, 30]]},
        {"segmentation": [8, 8, 12, 8, 12, 12, 8, 12], "category_id": 3},
        {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [40 * HEIGHT, 8 * HEIGHT]}, "iscrowd": 1},
        {"segmentation": [[1, 1, 2, 2]]},
    ]
    write_coco(*annotations[::step])
    expected = np.zeros((HEIGHT, WIDTH))
    expected[6:30, 4:30], expected[8:12, 8:12], expected[:, 40:] = 1, 2, 1
    dataset = open_shapes("coco")
    instances = dataset.load_instances(dataset.samples[0])
    assert np.array_equal(dataset[0][1], expected)
    assert sorted(np.unique(instances[instances > 0], return_counts=True)[1]) == [16, 240, 16 * 24 - 16]


@pytest.mark.parametrize(
    ("path", "image_directory"),
    [("annotations/instances_val2017.json", "val2017"), ("valid/_annotations.coco.json", "valid")],
)
def test_standard_coco_directories_are_detected(path, image_directory):
    write_coco({}, path=path, image_directory=image_directory)
    assert detect_layout(Path()) == "coco" and open_shapes("coco").class_pixel_counts[1] == 16 * 24


def test_categories_and_background_need_a_class():
    write_coco({}, {"category_id": 3, "segmentation": RUN_LENGTHS})
    classes, label_map = ("road", "vehicle"), {"car": "vehicle", 3: "ignore"}
    with pytest.raises(InputError, match=r"outside every shape.*data\.background"):
        open_shapes("coco", classes, label_map=label_map)
    with pytest.raises(InputError, match=r"no class 'car'.*data\.label_map"):
        open_shapes("coco", classes, background="road")
    for settings, expected in [({"background": "road"}, 0), ({"label_map": label_map | {"background": "ignore"}}, -1)]:
        labels = open_shapes("coco", classes, **{"label_map": label_map} | settings)[0][1]
        assert (labels[0, 0], labels[0, 3], labels[10, 10]) == (expected, -1, 1)


@pytest.mark.parametrize(
    ("annotation", "options", "message"),
    [
        ({"segmentation": []}, {}, "no segmentation"),
        ({"segmentation": [[0.1, 0.1, 0.2, 0.1, 0.2, 0.2]]}, {}, "no shape covers"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, {}, "far outside"),
        ({"segmentation": [[0, 0, 9, 0, 5, 5, 1]]}, {}, "odd number"),
        ({"segmentation": RUN_LENGTHS | {"counts": [5, 5]}}, {}, "do not cover"),
        ({"segmentation": RUN_LENGTHS | {"counts": "55"}}, {}, "do not cover"),
        ({"segmentation": RUN_LENGTHS | {"counts": "5ooo5"}}, {}, "Export the annotations again"),
        ({"segmentation": RUN_LENGTHS | {"size": [WIDTH, HEIGHT]}}, {}, "encoding is 40×48"),
        ({"image_id": 1}, {}, "image_id 1"),
        ({"category_id": 1}, {}, "category_id 1"),
        ({"category_id": None}, {}, "not a COCO"),
        ({}, {"image_size": (80, 96)}, "48×40.*96×80"),
        ({}, {"file_name": "../a.png"}, "not a path under"),
        ({}, {"file_name": "b.png"}, "b.png.*does not exist"),
    ],
)
def test_invalid_coco_file_is_rejected(annotation, options, message):
    write_coco(annotation, **options)
    with pytest.raises(InputError, match=message):
        open_shapes("coco")


YOLO_LINE = f"1 {4.5 / WIDTH} {6.5 / HEIGHT} {19.5 / WIDTH} {6.5 / HEIGHT} {19.5 / WIDTH} 0.74 {4.5 / WIDTH} 0.74"


def write_yolo(text=YOLO_LINE, config="val: images/val", directory="{}/val"):
    save_image(f"{directory.format('images')}/a.png", IMAGE)
    Path(directory.format("labels")).mkdir(parents=True, exist_ok=True)
    Path(f"{directory.format('labels')}/a.txt").write_text(text)
    Path("data.yaml").write_text(f"{config}\nnames: [traffic light, car]")


@pytest.mark.parametrize(
    ("config", "directory"),
    [
        ("path: /absent\nval: images/val", "{}/val"),
        ("val: ../valid/images", "valid/{}"),
        ("path: set\nval: [images/val]", "set/{}/val"),
        ("val: val.txt", "{}/val"),
    ],
)
def test_yolo_directories_give_labels_and_instances(config, directory):
    write_yolo(f"\ufeff{YOLO_LINE}\r\n\r\n", config, directory)
    Path("val.txt").write_text("./images/val/a.png\n")
    expected = np.zeros((HEIGHT, WIDTH))
    expected[6:30, 4:20] = 1
    dataset = open_shapes("yolo")
    assert detect_layout(Path()) == "yolo" and np.array_equal(dataset[0][1], expected)
    assert np.array_equal(dataset.load_instances(dataset.samples[0]), expected)


def test_yolo_image_without_label_file_is_background():
    write_yolo()
    save_image("images/val/b.png", IMAGE)
    Path("labels/val/classes.txt").write_text("car")
    dataset = open_shapes("yolo")
    assert not dataset[1][1].any() and "b.png" in dataset.warnings[0]
    assert all(open_shapes("yolo", sample=1, sample_seed=seed).samples[0].name == "a.png" for seed in range(4))
    with pytest.raises(InputError, match=r"data\.format: yolo"):
        open_shapes("folder")
    Path("labels/val/c.txt").touch()
    with pytest.raises(InputError, match=r"c\.txt: its image is missing"):
        open_shapes("yolo")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0.5 0.5 0.2 0.2", "bounding box"),
        ("1 4 6 20 6 20 30", "fractions"),
        ("1 0 0 1 0 nan 1", "fractions"),
        ("1 0 0 1 0 1 1 0.9", "pairs"),
        ("2 0 0 1 0 1 1", "class 2"),
        ("car 0 0 1 0 1 1", "expected numbers"),
    ],
)
def test_invalid_yolo_line_is_rejected(line, message):
    write_yolo(f"{YOLO_LINE}\n{line}")
    with pytest.raises(InputError, match=rf"a\.txt:2: .*{message}"):
        open_shapes("yolo")


@pytest.mark.parametrize(
    ("image_path", "mask_path"),
    [
        ("images/10k/val/a.jpg", "labels/sem_seg/masks/val/a.png"),
        ("seg/images/val/a.jpg", "seg/labels/val/a_train_id.png"),
    ],
)
def test_bdd100k_directories(image_path, mask_path):
    save_image(image_path, IMAGE)
    save_image(mask_path, LABELS)
    assert detect_layout(Path()) == "bdd100k"
    assert np.array_equal(open_shapes("bdd100k", CITYSCAPES_CLASSES)[0][1], LABELS)


def write_raster_mask(dtype, no_data_value, **options):
    """Write a mask whose first row is `no_data_value`, and return the expected labels."""
    mask, expected = LABELS.astype(dtype), LABELS.astype(int)
    mask[0], expected[0] = no_data_value, -1
    save_image("images/a.png", IMAGE)
    Path("labels").mkdir(exist_ok=True)
    tifffile.imwrite("labels/a.tif", mask, **options)
    return expected


@pytest.mark.parametrize(
    ("dtype", "no_data_value"),
    [
        ("int8", -128),
        ("int16", -9999),
        ("int32", -(2**31)),
        ("int64", -1),
        ("uint32", 2**32 - 1),
        ("float32", -3.4028235e38),
        ("float64", -999.9),
    ],
)
def test_no_data_value_comes_from_policy_or_geotiff(dtype, no_data_value):
    expected = write_raster_mask(dtype, no_data_value)
    with pytest.raises(InputError, match=r"set data\.ignore_index") as error_info:
        load_samples()
    suggested_value = str(error_info.value).rpartition(" ")[2].removesuffix(".")
    for ignore_index in (no_data_value, suggested_value):
        assert np.array_equal(load_samples(ignore_index=ignore_index)["a.png"][1], expected)
    write_raster_mask(dtype, no_data_value, extratags=[(42113, "s", 0, str(no_data_value))])
    assert np.array_equal(load_samples()["a.png"][1], expected)


@pytest.mark.parametrize("settings", [{}, {"ignore_index": float("nan")}])
def test_nan_is_ignored_and_a_class_is_never_no_data(settings):
    expected = write_raster_mask("float32", np.nan, extratags=[(42113, "s", 0, "0")])
    assert np.array_equal(load_samples(**settings)["a.png"][1], expected)


def test_label_map_takes_negative_values_and_fractions_are_rejected():
    write_raster_mask("int16", -5)
    assert (load_samples(label_map={-5: toys.CLASSES[2]})["a.png"][1][0] == 2).all()
    write_raster_mask("float32", 1.5)
    with pytest.raises(InputError, match=r"1\.5.*fractions"):
        load_samples()


@pytest.mark.parametrize(
    "settings", [{"label_map": {"car": 1}}, {"annotation_file": "a.json"}, {"factory": "a:b", "format": "voc"}]
)
def test_key_of_another_format_is_rejected(settings):
    with pytest.raises(ValidationError):
        DataSettings(**settings)
