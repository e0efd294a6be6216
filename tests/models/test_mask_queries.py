"""Mask classifiers, compared with the post-processing of transformers."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from segguard import InputError
from segguard.models.inference.fast_path import FastPath, InferenceMode
from segguard.models.mask_queries import MaskQueries, compute_semantic_scores
from tests.support import toys
from tests.support.inference_server import MODEL_PATH, InferenceServer
from tests.support.networks import IMAGE, SETTINGS, load_with_settings
from tests.support.processes import serve_http

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = {"id2label": dict(enumerate("abc"))}
RESNET = transformers.ResNetConfig(
    embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_features=[f"stage{n}" for n in (1, 2, 3, 4)]
)
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def create_mask2former():
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"), 32)
    config = transformers.Mask2FormerConfig(
        backbone_config=RESNET, dim_feedforward=8, encoder_layers=1, decoder_layers=2, num_queries=8, **widths, **LABELS
    )
    processor = transformers.Mask2FormerImageProcessorPil(size={"shortest_edge": 70, "longest_edge": 200})
    return transformers.Mask2FormerForUniversalSegmentation(config), processor


def create_maskformer():
    decoder_config = transformers.DetrConfig(backbone_config=RESNET, num_queries=8, **DETR)
    config = transformers.MaskFormerConfig(
        backbone_config=RESNET, decoder_config=decoder_config, fpn_feature_size=32, mask_feature_size=32, **LABELS
    )
    processor = transformers.MaskFormerImageProcessorPil(size={"height": 64, "width": 96})
    return transformers.MaskFormerForInstanceSegmentation(config), processor


def create_detr():
    config = transformers.DetrConfig(backbone_config=RESNET, num_queries=8, **DETR | {"d_model": 128}, **LABELS)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 200})
    return transformers.DetrForSegmentation(config), processor


def create_eomt():
    config = transformers.EomtConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_blocks=1, image_size=64, num_queries=8, **LABELS
    )
    processor = transformers.EomtImageProcessorPil(
        size={"shortest_edge": 64, "longest_edge": None}, do_split_image=True
    )
    return transformers.EomtForUniversalSegmentation(config), processor


def randomize_weights(network):
    """The default initialization gives nearly constant masks."""
    for parameter in network.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return network.eval()


@torch.no_grad()
def assert_matches_transformers(model, network, processor, pixels):
    outputs = network(**processor(images=pixels, return_tensors="pt"))
    (expected,) = processor.post_process_semantic_segmentation(
        outputs, [pixels.shape[:2]], return_segmentation_scores=True
    )
    image, pipeline = torch.from_numpy(pixels), model.pipeline
    input_size = pipeline.compute_input_size(pixels.shape[:2])
    windows = pipeline.prepare_windows(pipeline.resize_image(image)[None], input_size)
    scores = pipeline.merge_scores(model.network(windows), input_size, pixels.shape[:2])[0]
    spread = float(expected.segmentation_scores.std((1, 2)).max())
    torch.testing.assert_close(scores, expected.segmentation_scores, atol=0.01 * spread, rtol=0)
    assert (model.predict(image) != expected.segmentation).sum() <= 2


@pytest.mark.parametrize("create_model", [create_mask2former, create_maskformer, create_detr, create_eomt])
def test_directory_matches_transformers_and_has_gradients(create_model):
    torch.manual_seed(0)
    network, processor = create_model()
    randomize_weights(network).save_pretrained("model")
    processor.save_pretrained("model")
    model = load_with_settings("model", {})
    for pixels in (IMAGE, IMAGE[:50].transpose(1, 0, 2).copy()):
        assert_matches_transformers(model, network, processor, pixels)
    image = torch.from_numpy(IMAGE)
    levels = image[None].float().requires_grad_()
    logits = FastPath(model, InferenceMode("fp32"), image).compute_logits(levels)
    assert torch.autograd.grad(logits[:, 0].sum(), levels)[0].abs().sum() > 0


def test_module_in_memory_matches_transformers():
    torch.manual_seed(0)
    network, _ = create_mask2former()
    processor = transformers.Mask2FormerImageProcessorPil(do_resize=False, image_mean=SETTINGS["mean"], image_std=0.25)
    assert_matches_transformers(load_with_settings(randomize_weights(network)), network, processor, IMAGE)


class QueryNetwork(nn.Module):
    """Expresses the vulnerable toy model as one query for each class, and a "no object" query."""

    def __init__(self, pack=lambda *queries: queries, gain=1):
        super().__init__()
        self.net, self.pack, self.gain = toys.VulnerableModel(), pack, gain

    def forward(self, images):
        logits = self.net(images)
        margins = logits - logits.topk(2, dim=1).values.mean(1, keepdim=True)
        masks = torch.cat([torch.full_like(margins[:, :1], 9), self.gain * margins], dim=1)
        return self.pack(9 * torch.eye(4)[[3, 0, 1, 2]].expand(len(images), -1, -1), masks)


@pytest.mark.parametrize(
    "pack",
    [
        lambda classes, masks: (masks, classes),
        lambda classes, masks: {"pred_logits": classes, "pred_masks": masks, "aux": -masks},
        lambda classes, masks: SimpleNamespace(logits=classes, pred_masks=masks),
    ],
)
def test_queries_are_found_in_any_container(pack):
    image = torch.from_numpy(IMAGE)
    expected = load_with_settings(toys.VulnerableModel()).predict(image)
    assert (load_with_settings(QueryNetwork(pack)).predict(image) != expected).sum() <= 2


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda classes, masks: {"pred_logits": classes[..., :3], "pred_masks": masks}, "3 class logits"),
        (lambda classes, masks: (classes.softmax(2), masks.sigmoid()), "masks between 0 and 1"),
        (lambda classes, masks: (classes, masks[..., 5:-5]), r"model\.output_extent"),
    ],
)
def test_ambiguous_queries_are_rejected(pack, message):
    with pytest.raises(InputError, match=message):
        load_with_settings(QueryNetwork(pack)).predict(torch.from_numpy(IMAGE))


def test_served_queries_match_the_module():
    network, image = QueryNetwork().requires_grad_(False), torch.from_numpy(IMAGE[:16, :24])

    def run_network(values):
        return dict(zip(("a", "b"), (logits.numpy() for logits in network(torch.tensor(values))), strict=True))

    with serve_http(InferenceServer(model=run_network, outputs=("a", "b")).create_handler()) as origin:
        prediction = load_with_settings(origin + MODEL_PATH).predict(image)
    assert torch.equal(prediction, load_with_settings(network).predict(image))


@pytest.mark.parametrize("seed", range(5))
def test_logits_have_argmax_of_scores(seed):
    torch.manual_seed(seed)
    queries = MaskQueries(3 * torch.randn(2, 6, 5), F.interpolate(10 * torch.randn(2, 6, 4, 4), 16, mode="bilinear"))
    scores = compute_semantic_scores(queries, None)
    logits = compute_semantic_scores(MaskQueries(*(values.requires_grad_() for values in queries)), None)
    assert torch.equal(logits.argmax(1), scores.argmax(1))


def test_margin_and_its_gradient_do_not_saturate():
    class_logits = 9 * torch.eye(3)[None, :2]
    distances = torch.tensor([20.0, 100.0, 500.0])
    mask_logits = torch.stack([distances, -distances])[None, :, None].requires_grad_()
    logits = compute_semantic_scores(MaskQueries(class_logits, mask_logits), None)
    margins = (logits[:, 0] - logits[:, 1]).flatten()
    (gradient,) = torch.autograd.grad(margins.sum(), mask_logits)
    assert (margins.diff() > 10).all() and (gradient[:, 0] > 0.1).all() and (gradient[:, 1] < -0.1).all()


def test_white_box_attack_runs_on_queries(data, check):
    result = check(QueryNetwork(gain=20), toys.make_policy(data, ["noise", "auto"])).scenarios["s"]
    assert result.attacks["auto"].access == "gradients"
    assert result.attacks["auto"].robust_miou < result.attacks["noise"].robust_miou - 0.05
