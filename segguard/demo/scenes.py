"""Procedurally generated street scenes and their label maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

PALETTE = {
    "sky": (70, 130, 180),
    "building": (70, 70, 70),
    "vegetation": (107, 142, 35),
    "sidewalk": (244, 35, 232),
    "road": (128, 64, 128),
    "car": (0, 0, 142),
    "person": (220, 20, 60),
    "traffic sign": (220, 220, 0),
}
CLASSES = tuple(PALETTE)
WIDTH, HEIGHT = 256, 128  # the extent of scene coordinates


class _SceneRenderer:
    """Draws each shape into an image and into its label map."""

    def __init__(self, seed: int, scale: int) -> None:
        self.rng, self._scale = np.random.default_rng(seed), scale
        size = (WIDTH * scale, HEIGHT * scale)
        self.image, self.labels = Image.new("RGB", size), Image.new("L", size)

    def jitter_color(self, color: Sequence[float], deviation: float) -> tuple[int, ...]:
        shift = self.rng.normal(0, deviation) + self.rng.normal(0, deviation / 3, 3)
        return tuple(np.clip(np.add(color, shift), 0, 255).astype(int).tolist())

    def sample_color(self) -> tuple[int, ...]:
        return tuple(self.rng.integers(20, 220, 3).tolist())

    def draw_shape(self, shape: str, coordinates: Sequence[float], color: tuple[int, ...], class_name: str) -> None:
        scaled = [value * self._scale for value in coordinates]
        for layer, fill in ((self.image, color), (self.labels, CLASSES.index(class_name))):
            getattr(ImageDraw.Draw(layer), shape)(scaled, fill=fill)


def write_scenes(root: Path, count: int, scale: int = 1) -> None:
    """Write the first `count` scenes in the `folder` layout. Training uses seeds from 10,000 up."""
    for seed in range(count):
        for directory, pixels in zip(("images", "labels"), generate_street_scene(seed, scale), strict=True):
            (root / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / directory / f"street_{seed:02}.png", compress_level=1)


def generate_street_scene(seed: int, scale: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB image and its labels, of `scale` times 256×128 pixels."""
    renderer = _SceneRenderer(seed, scale)
    rng = renderer.rng
    horizon, center = rng.uniform(55, 70), rng.uniform(90, 166)
    renderer.draw_shape("rectangle", (0, 0, WIDTH, horizon), renderer.jitter_color((150, 180, 215), 22), "sky")
    _draw_skyline(renderer, horizon)
    _draw_ground(renderer, horizon, center)
    draw_functions = (
        [_draw_car] * rng.integers(1, 4) + [_draw_person] * rng.integers(1, 4) + [_draw_sign] * rng.integers(1, 3)
    )
    bottoms = rng.uniform(horizon + 16, HEIGHT - 3, len(draw_functions))
    for index in np.argsort(bottoms):  # from far to near
        bottom = bottoms[index]
        draw_functions[index](renderer, rng.uniform(15, WIDTH - 15), bottom, 0.55 + (bottom - horizon) / 70)
    blurred = np.asarray(renderer.image.filter(ImageFilter.GaussianBlur(0.6 * scale)), np.float32)
    illumination = Image.fromarray(rng.uniform(0.8, 1.15, (4, 8)).astype(np.float32)).resize(renderer.image.size)
    pixels = blurred * np.asarray(illumination)[..., None] + rng.normal(0, 4, blurred.shape)
    return pixels.clip(0, 255).astype(np.uint8), np.array(renderer.labels)


def _draw_skyline(renderer: _SceneRenderer, horizon: float) -> None:
    rng, left = renderer.rng, -10.0
    while left < WIDTH:
        right, top = left + rng.uniform(25, 60), rng.uniform(2, horizon - 18)
        wall_color = renderer.jitter_color((140, 120, 108), 30)
        renderer.draw_shape("rectangle", (left, top, right, horizon), wall_color, "building")
        window_color = renderer.jitter_color((70, 85, 105), 20)
        for x in np.arange(left + 4, right - 6, 9):
            for y in np.arange(top + 4, horizon - 8, 10):
                renderer.draw_shape("rectangle", (x, y, x + 4, y + 5), window_color, "building")
        left = right + rng.uniform(0, 22)
    for x in rng.uniform(0, WIDTH, rng.integers(1, 4)):
        for dx, dy in rng.normal(0, 6, (14, 2)):
            y = horizon - 16 + dy
            leaf_color = renderer.jitter_color((70, 110, 60), 16)
            renderer.draw_shape("ellipse", (x + dx - 7, y - 7, x + dx + 7, y + 7), leaf_color, "vegetation")


def _draw_ground(renderer: _SceneRenderer, horizon: float, center: float) -> None:
    sidewalk_color = renderer.jitter_color((150, 143, 138), 12)
    renderer.draw_shape("rectangle", (0, horizon, WIDTH, HEIGHT), sidewalk_color, "sidewalk")
    right, left = center + renderer.rng.uniform(90, 150), center - renderer.rng.uniform(90, 150)
    road = (center - 22, horizon, center + 22, horizon, right, HEIGHT, left, HEIGHT)
    renderer.draw_shape("polygon", road, renderer.jitter_color((88, 88, 94), 12), "road")
    for top in np.arange(horizon + 6, HEIGHT, 14):
        marking_color = renderer.jitter_color((215, 215, 205), 10)
        renderer.draw_shape("rectangle", (center - 1, top, center + 1, top + 6), marking_color, "road")


def _compute_box(x: float, bottom: float, size: float, offsets: Sequence[float]) -> list[float]:
    """Convert `offsets` from an object's bottom center, in multiples of `size`, to scene coordinates."""
    return [origin + size * offset for origin, offset in zip((x, bottom, x, bottom), offsets, strict=True)]


def _draw_car(renderer: _SceneRenderer, x: float, bottom: float, size: float) -> None:
    body_color = renderer.sample_color()
    parts = [
        ("rectangle", (-20, -15, 20, -4), body_color),
        ("rectangle", (-12, -24, 12, -15), body_color),
        ("rectangle", (-10, -22, 10, -16), renderer.jitter_color((60, 75, 90), 12)),
        ("ellipse", (-16, -8, -8, 0), renderer.jitter_color((25, 25, 25), 6)),
        ("ellipse", (8, -8, 16, 0), renderer.jitter_color((25, 25, 25), 6)),
    ]
    for shape, offsets, color in parts:
        renderer.draw_shape(shape, _compute_box(x, bottom, size, offsets), color, "car")


def _draw_person(renderer: _SceneRenderer, x: float, bottom: float, size: float) -> None:
    parts = [
        ("rectangle", (-4, -15, 4, 0), renderer.jitter_color((45, 48, 75), 18)),
        ("rectangle", (-5.5, -29, 5.5, -15), renderer.sample_color()),
        ("ellipse", (-3.5, -36, 3.5, -29), renderer.jitter_color((185, 140, 115), 28)),
    ]
    for shape, offsets, color in parts:
        renderer.draw_shape(shape, _compute_box(x, bottom, size, offsets), color, "person")


def _draw_sign(renderer: _SceneRenderer, x: float, bottom: float, size: float) -> None:
    y = bottom - 42 * size
    rim_color = renderer.jitter_color([(195, 35, 35), (30, 70, 180), (225, 190, 30)][renderer.rng.integers(3)], 12)
    pole_color = renderer.jitter_color((110, 110, 110), 10)
    renderer.draw_shape("rectangle", (x - 0.5, y, x + 0.5, bottom), pole_color, "traffic sign")
    for radius, color in ((9 * size, rim_color), (5 * size, renderer.jitter_color((230, 230, 230), 8))):
        renderer.draw_shape("ellipse", (x - radius, y - radius, x + radius, y + radius), color, "traffic sign")
