"""The white-box attacks: one loop over a batch, with a loss and a perturbation. Plugins import these names."""

from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.linf import LinfPerturbation
from segguard.attacks.white_box.loop import BatchPerturbation, GradientLoop
from segguard.attacks.white_box.sparse import SparsePerturbation

__all__ = ["BatchPerturbation", "BatchSearch", "GradientLoop", "ImageBatch", "LinfPerturbation", "SparsePerturbation"]
