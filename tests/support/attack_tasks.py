"""Builds an attack's `Task` by hand, or its `AttackRunner` on toy scenes."""

import numpy as np
import torch

from segguard.attacks import Edit, Task, painted
from segguard.attacks.regions import Regions
from segguard.attacks.registry import ATTACKS
from segguard.attacks.runner import AttackRunner
from segguard.attacks.sample import make_sample
from segguard.metrics.objects import ObjectSet, find_objects
from segguard.models.inference.fast_path import FastPath, InferenceMode, list_inference_modes
from segguard.models.inference.view import View
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from segguard.planning import plan_attacks
from segguard.policy import load_policy
from segguard.threats import parse_budget
from tests.support import toys

SEARCHES = {f"{name}-{attack.threat}-{attack.access}": (name, attack) for name in ATTACKS for attack in ATTACKS[name]}
WHITE_BOX_SEARCHES = [key for key, (_, attack) in SEARCHES.items() if attack.batched]
CPU, FP32 = torch.device("cpu"), InferenceMode("fp32")


def create_task(image, labels, num_classes, queries, seed=0, focus=(), **budget):
    threat = parse_budget({"queries": queries, **budget})
    frame = make_sample("x", image, labels, None, num_classes).frame
    streams = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    view = View(tuple(labels.shape), image.device)
    return Task(image, Regions(labels, num_classes, threat), view, threat, frame, queries - 1, *streams, focus)


def predict_labels(image):
    return toys.VulnerableModel()(image.permute(2, 0, 1)[None] / 255)[0].argmax(0)


def create_scene_task(queries, seed=0, **budget):
    """The last of its four classes is never predicted."""
    image = torch.from_numpy(toys.generate_scene(seed)[0])
    return create_task(image, predict_labels(image), 4, queries, seed, (2, 3), **budget)


def render_proposal(task, proposal):
    proposal = proposal() if callable(proposal) else proposal
    return painted(task.image, *proposal) if isinstance(proposal, Edit) else proposal


def run_search(search, task, predict=predict_labels, max_queries=None):
    """Respond to a decision-based search's edits with `predict(image)`, and return the edits."""
    edits, edit = [], next(search, None)
    while edit is not None and len(edits) != max_queries:
        edits.append(edit)
        try:
            edit = search.send(predict(render_proposal(task, edit)))
        except StopIteration:
            break
    return edits


def create_runner(entry, budget, seeds):
    """Attack one scene for each of `seeds`. The critical class `absent` is never predicted."""
    values = toys.make_policy(".", critical_classes=["person", "absent"])
    values["model"]["classes"] = [*toys.CLASSES, "absent"]
    policy = load_policy(values | {"scenarios": {"s": {"budget": budget, "attacks": [entry]}}})
    network = torch.nn.Sequential(toys.VulnerableModel(), torch.nn.ConstantPad3d((0, 0, 0, 0, 0, 1), -99.0))
    model = load_model(network, ModelSpec("toy", policy.model), ())
    images = [torch.from_numpy(toys.generate_scene(seed)[0]) for seed in seeds]
    samples = [make_sample(str(index), image, model.predict(image), None, 4) for index, image in enumerate(images)]
    path = FastPath(model, list_inference_modes(model, images[0].device)[0], images[0])
    return AttackRunner(plan_attacks(policy, model)[0], samples, model, path)


def plan_search(search, network, budget=None, **model_settings):
    """Return the plan of one of `SEARCHES`, with `budget` merged into its default one, and the loaded model."""
    scenario = toys.make_scenario(*SEARCHES[search])
    scenario["budget"] = scenario["budget"] | (budget or {})
    values = toys.make_policy(".", critical_classes=["person"], scenarios={"s": scenario})
    values["model"] |= model_settings
    policy = load_policy(values)
    model = load_model(network, ModelSpec("toy", policy.model), ())
    return plan_attacks(policy, model)[0], model


def create_samples(model, scenes, device=CPU, min_area=1):
    """`scenes` maps a name to an image and its ground truth."""
    model.to(device)
    samples = []
    for name, (image, labels) in scenes.items():
        people = ObjectSet(tuple(find_objects(labels, None, 2, min_area)), min_area=min_area)
        image, labels = torch.from_numpy(image).to(device), torch.from_numpy(labels).to(device)
        samples.append(make_sample(str(name), image, model.predict(image), labels, len(model.classes), [2], people))
    return samples


def start_search(planned, model, samples, mode=FP32, **options):
    return AttackRunner(planned, samples, model, FastPath(model, mode, samples[0].image), **options)


def collect_results(runner):
    """Run to the end, and return each image's adversarial examples, which `AttackRun` checks against the budget."""
    for _ in runner.iterate_steps():
        pass
    perturbations = (
        [run.get_best_perturbation(), *(run.build_perturbation(extra.image) for extra in run.task.extras)]
        for run in runner.runs
    )
    return [np.stack([perturbation.image for perturbation in by_image]) for by_image in perturbations]
