"""Input filters and gradient obfuscations, and a toy to test them on. Images are B×3×H×W, from 0 to 1."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import toys

DEFECT_THRESHOLD = 40 / 255
OCCLUSION_BUDGET = {"sparsity": 0.12, "class_sparsity": 1, "queries": 50}  # covers a toy scene's person


class DefendedModel(nn.Module):
    def __init__(self, defense, network):
        super().__init__()
        self.defense, self.network = defense, network

    def forward(self, images):
        return self.network(self.defense(images))


class BlueSensitiveModel(toys.RobustModel):
    """One road pixel whose blue rises and whose green falls by 30 gray levels turns its 5×5 neighborhood to sky."""

    def forward(self, images):
        logits = self.colour(images)
        return torch.cat([F.max_pool2d(logits[:, :1], 5, 1, 2) + 0.75, logits[:, 1:]], dim=1)


class OcclusionSensitiveModel(toys.RobustModel):
    """Detects a person while any pixel of it is visible. Its gradient there is zero, and leads elsewhere."""

    def forward(self, images):
        distances = (images - toys.COLORS[2, 0] / 255).abs().mean(1, keepdim=True)
        is_near_person = F.max_pool2d((distances < 0.05).float(), 5, 1, 2)
        person = 6 * is_near_person - 3 + images[..., :2].mean((1, 2, 3), keepdim=True)
        return torch.cat([self.colour(images)[:, :2] * (1 - is_near_person), person], dim=1)


def extract_windows(images):
    return F.pad(images, (1, 1, 1, 1), mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4)


def apply_median(images):
    return extract_windows(images).median(4).values


def correct_defective_pixels(images):
    medians = apply_median(images)
    return torch.where((images - medians).abs() > DEFECT_THRESHOLD, medians, images)


def clamp_to_neighbors(images):
    windows = extract_windows(images)
    neighbors = torch.cat([windows[..., :4], windows[..., 5:]], dim=4)
    return images.clamp(neighbors.min(4).values, neighbors.max(4).values)


def create_opencv_defense(transform):
    def apply_transform(images):
        pixels = (255 * images.detach()).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
        transformed = np.stack([transform(image) for image in pixels])
        return torch.from_numpy(transformed).permute(0, 3, 1, 2).to(images) / 255

    return apply_transform


def compress_jpeg(pixels):
    settings = [cv2.IMWRITE_JPEG_QUALITY, 98, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imdecode(cv2.imencode(".jpg", pixels, settings)[1], cv2.IMREAD_COLOR)


def distort_gradient(distort, network):
    """Return `network` with the same outputs, and with `distort` applied to the gradient at its logits."""

    def register_hook(_module, _inputs, logits):
        if logits.requires_grad:
            logits.register_hook(distort)

    network.register_forward_hook(register_hook)
    return network
