"""Data sets: from a directory layout to named images and label maps."""

from segguard.data.dataset import SampleInfo, SegmentationDataset, open_dataset

__all__ = ["SampleInfo", "SegmentationDataset", "open_dataset"]
