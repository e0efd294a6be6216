"""Cityscapes' 19 scored classes, the `labelIds` values that denote them, and its file names."""

_SCORED_CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
CLASSES = tuple(_SCORED_CLASSES.values())
LABEL_IDS = range(34)
_TRAIN_IDS = {label_id: str(train_id) for train_id, label_id in enumerate(_SCORED_CLASSES)}
TO_TRAIN_IDS = {str(label_id): _TRAIN_IDS.get(label_id, "ignore") for label_id in LABEL_IDS}
TO_NAMES = {str(label_id): _SCORED_CLASSES.get(label_id, "ignore") for label_id in LABEL_IDS}
# An image is named CITY_SEQUENCE_FRAME_leftImg8bit.png.
SEQUENCE_PATTERN = r"([^/]+_\d+)_\d+_leftImg8bit\.\w+$"
