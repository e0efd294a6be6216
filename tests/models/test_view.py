"""Views and the fast path at the network's resolution, compared with dense computation at the image's."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from segguard.metrics.agreement import find_inconsistent_class
from segguard.models.base import NetworkModel
from segguard.models.inference.fast_path import EXACT_MODE, FastPath, InferenceMode
from segguard.models.inference.pipeline import Pipeline
from segguard.models.inference.upsampling import argmax_classes
from segguard.models.inference.view import View

CPU = torch.device("cpu")
SIZE = (48, 60)


def create_noise(size=SIZE, seed=0):
    return torch.randint(256, (*size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def create_model(network, classes=5, **pipeline):
    names = tuple(map(str, range(classes)))
    steps = Pipeline(mean=(128,) * 3, std=(64,) * 3, **pipeline)
    return NetworkModel(network=network, pipeline=steps, classes=names, source="toy", sha256="", config_sha256="")


def create_strided_layer(stride, classes=5):
    torch.manual_seed(0)
    return nn.Conv2d(3, classes, stride, stride, bias=False).requires_grad_(False)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("input_size", [SIZE, (12, 15), (24, 30), (16, 20), (37, 23), (48, 7)])
def test_sparse_resize_and_gradient_match_dense_ones(input_size, antialias):
    torch.manual_seed(0)
    view, image = View(SIZE, CPU, input_size, antialias=antialias), create_noise()
    pixels = torch.randperm(48 * 60)[:900]
    colors = create_noise((900,), seed=1)
    perturbed = image.flatten(0, 1).index_copy(0, pixels, colors).view_as(image)
    assert torch.allclose(
        view.apply_pixel_changes(view.resize_image(image), image, pixels, colors),
        view.resize_image(perturbed),
        atol=0.01,
    )

    leaf, input_gradient = image.float().requires_grad_(), torch.randn(*input_size, 3)
    (gradient,) = torch.autograd.grad(view.resize_image(leaf), leaf, input_gradient)
    assert torch.allclose(
        view.backpropagate_to_pixels(input_gradient, pixels), gradient.flatten(0, 1)[pixels], atol=1e-4
    )
    read_gradient = view.backpropagate_to_read_pixels(input_gradient.permute(2, 0, 1)).flatten(1).T
    assert torch.allclose(read_gradient, gradient.flatten(0, 1)[view.get_read_pixels()], atol=1e-4)
    assert gradient.flatten(0, 1).index_fill(0, view.get_read_pixels(), 0).abs().max() < 1e-4
    (reads,) = torch.autograd.grad(view.resize_image(leaf)[..., 0].sum(), leaf)

    inputs = torch.arange(input_size[0] * input_size[1])
    sources, weights = view.get_source_pixels(inputs)
    assert sorted(sources[weights > 0].tolist()) == (reads[..., 0].flatten() > 1e-7).nonzero()[:, 0].tolist()
    assert (view.upsample_values(inputs.view(input_size)).flatten()[sources] == inputs[:, None]).all()


def test_cell_contains_its_center():
    view = View(SIZE, CPU, (24, 30), (7, 11))
    centers = view.sample_on_grid(torch.arange(48 * 60).view(SIZE))
    assert view.get_cell_indices(centers.flatten()).tolist() == list(range(7 * 11))


@pytest.mark.parametrize(
    ("stride", "classes", "resized", "input_size", "grid"),
    [
        (4, 5, (24, 28), (24, 28), (12, 14)),
        (4, 150, (24, 28), (24, 28), (6, 7)),
        (1, 5, (24, 28), (24, 28), (24, 28)),
        (8, 5, (96, 120), SIZE, (24, 30)),
    ],
)
def test_grid_size_depends_on_output_stride(stride, classes, resized, input_size, grid):
    view = create_model(create_strided_layer(stride, classes), classes, resize=lambda _: resized).get_view(SIZE, CPU)
    assert (view.input_size, view.grid) == (input_size, grid)


@pytest.mark.parametrize(
    "mode", [EXACT_MODE, InferenceMode("fp32, folded", optimized=True)], ids=lambda mode: mode.name
)
@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"via_input": True},
        {"via_input": True, "pad_divisor": 40, "pad_centred": True},
        {"via_input": True, "crop": (32, 32), "stride": (20, 20), "align_corners": True},
    ],
)
def test_grid_predictions_match_full_size_predictions(mode, steps):
    image = create_noise((256, 320))
    model = create_model(create_strided_layer(8), resize=lambda _: (64, 80), **steps)
    view, path = model.get_view((256, 320), CPU), FastPath(model, mode, image)
    inputs, exact = view.resize_image(image)[None], view.sample_on_grid(model.predict(image))
    assert (path.predict_grid_labels(inputs, view)[0] == exact).float().mean() > 0.95
    logits = path.compute_grid_logits(inputs.requires_grad_(), view)
    assert (logits[0].argmax(0) == exact).float().mean() > 0.95
    assert torch.autograd.grad(logits.sum(), inputs)[0].any()


@pytest.mark.parametrize("seed", range(40))
def test_large_image_labels_match_dense_argmax(seed, monkeypatch):
    monkeypatch.setattr("segguard.models.inference.pipeline.MAX_DENSE_SCORES", 0)
    monkeypatch.setattr("segguard.models.inference.pipeline.MAX_GPU_SCORES", 30_000)
    generator = random.Random(seed)
    torch.manual_seed(seed)
    size, original, output = (
        (generator.randint(1, maximum), generator.randint(1, maximum)) for maximum in (60, 150, 30)
    )
    steps = generator.choice([{}, {"pad_divisor": 16, "pad_centred": True}, {"crop": (24, 32), "stride": (9, 20)}])
    corners = {name: generator.random() < 0.5 for name in ("align_corners", "restore_align_corners")}
    pipeline = Pipeline(via_input=bool(steps) or generator.random() < 0.5, **steps, **corners)
    outputs = nn.functional.interpolate(
        torch.randn(2 * len(pipeline.compute_windows(size)), 7, 4, 4), output, mode="bicubic"
    )
    scores = pipeline.merge_scores(outputs, size, original)
    for compute_labels in (pipeline.compute_labels, pipeline._compute_labels_in_chunks):
        selected_scores = scores.gather(1, compute_labels(outputs, size, original)[:, None])[:, 0]
        assert (scores.amax(1) - selected_scores).max() < 1e-5


def test_batch_size_depends_on_input_size(monkeypatch):
    monkeypatch.setattr("segguard.models.inference.runtime._get_gpu_bytes", lambda _: 16 << 30)
    cuda, image_size = torch.device("cuda"), (1024, 2048)
    whole, downsampling = (
        create_model(create_strided_layer(1)),
        create_model(create_strided_layer(1), resize=lambda _: (256, 512)),
    )
    sliding = create_model(create_strided_layer(1), via_input=True, crop=(768, 768), stride=(512, 512))
    sizes = [model.compute_batch_size(image_size, cuda, gradients=False) for model in (sliding, whole, downsampling)]
    assert sizes[0] < sizes[1] < sizes[2] > downsampling.compute_batch_size(image_size, cuda, gradients=True)


class RandomShift(nn.Module):
    def forward(self, images):
        return images.roll(random.randrange(40) + np.random.randint(40) + int(torch.randint(40, ())), 3)


def test_stochastic_model_is_deterministic_and_preserves_generator_state():
    model, draws, labels = create_model(RandomShift(), 3), [], []
    for seed, predicts in [(1, True), (1, False), (2, True)]:
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)
        labels += [model.predict(create_noise())] if predicts else []
        draws.append((random.random(), np.random.rand(), float(torch.rand(()))))
    assert torch.equal(*labels) and draws[0] == draws[1]


def test_precision_flags_are_overridden_and_restored(request):
    for kernel, precision in [(torch.backends.cuda.matmul, "tf32"), (torch.backends.mkldnn.conv, "bf16")]:
        request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
        kernel.fp32_precision = precision
    network, recorded = create_strided_layer(1), []
    network.register_forward_hook(lambda *_: recorded.append(torch.backends.mkldnn.conv.fp32_precision))
    create_model(network).predict(create_noise())
    assert recorded == ["ieee"] and torch.backends.mkldnn.conv.fp32_precision == "bf16"


def test_fast_path_rounds_resized_image_like_exact_path():
    network, recorded, image = create_strided_layer(1), [], create_noise()
    network.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    model = create_model(network, resize=lambda _: (12, 15))
    model.predict(image)
    view, path = model.get_view(SIZE, CPU), FastPath(model, InferenceMode("fp32"), image)
    path.predict_labels(image[None])
    path.predict_grid_labels(view.resize_image(image)[None], view)
    assert len(recorded) == 3 and all(torch.equal(inputs, recorded[0]) for inputs in recorded)


def test_consistency_check_tolerates_boundary_noise_but_not_a_missed_class():
    def create_counts(missed, area):
        return np.array([[0, missed], [missed, 0], [100_000 - area, area]])

    stable_counts = create_counts(0, 60)
    assert find_inconsistent_class(create_counts(40, 60), create_counts(10, 60), stable_counts, image_count=1) == 1
    assert (
        find_inconsistent_class(create_counts(40, 60), create_counts(10, 60), create_counts(20, 60), image_count=1)
        is None
    )
    moved = np.array([[500, 0], [0, 500], [0, 0]])
    assert (
        find_inconsistent_class(create_counts(0, 0) + moved, create_counts(0, 0), create_counts(0, 0), image_count=1)
        == 1
    )
    assert (
        find_inconsistent_class(create_counts(500, 600), create_counts(0, 0), create_counts(600, 600), image_count=1)
        == 1
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 11, 8, 12), (3, 5, 7, 9), (1, 150, 8, 8), (2, 2, 1, 1), (0, 3, 4, 4)])
def test_argmax_returns_first_index_on_ties(shape, dtype, layout):
    scores = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0))
    labels = argmax_classes(scores.to(dtype).contiguous(memory_format=layout))
    assert labels.tolist() == scores.numpy().argmax(1).tolist()
