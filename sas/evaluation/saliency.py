"""Gradient-times-activation saliency maps."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from sas.backbones.adapting import AdaptedTowers
from sas.backbones.backbone import ImageBatch
from sas.backbones.image_tower import ImageTower
from sas.data.classes import LabelSpace
from sas.data.images import View
from sas.evaluation.classifier import Classifier

PIXEL_GRID_SIZE = 14
UNSMOOTHED_WEIGHT = 0.2


def compute_saliency_map(classifier: Classifier, view: View, classes: LabelSpace, label: int) -> np.ndarray:
    """Return a map (rows, columns) in [0, 1] of the regions that raise the logit of `label` above the mean logit.

    It is gradient times activation at the patches that the last attention reads, smoothed over neighbors.
    A tower without blocks uses its pixels.
    """
    method = classifier.method.eval()
    tower = method.backbone.image
    pixels = method.backbone.load_pixel_values([view]).requires_grad_()
    towers = [tower, *(module.image for module in method.modules() if isinstance(module, AdaptedTowers))]
    token_count = tower.embed(pixels).shape[1] if tower.blocks else 0
    activations: list[Tensor] = []

    def capture_activation(norm: nn.Module, arguments: object, output: Tensor) -> Tensor:
        if output.shape[-2] < token_count:  # the method is pooling its prompt tokens, not the patches
            return output
        activations.append(output.detach().requires_grad_())
        return activations[-1]

    trainable_parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    with ExitStack() as stack, torch.enable_grad():
        for norm in [_get_last_norm(image_tower) for image_tower in towers if image_tower.blocks]:
            stack.enter_context(norm.register_forward_hook(capture_activation))
        for parameter in trainable_parameters:  # frozen temporarily, so that the text tower builds no graph
            stack.callback(parameter.requires_grad_(False).requires_grad_, True)
        features = None if method.needs_pixels else method.backbone.encode_images(pixels)
        logits = classifier(ImageBatch(pixels, features), classes)[0]
        inputs = activations or [pixels]  # no hook runs in a ResNet or in a method's custom tower
        gradients = torch.autograd.grad(logits[label] - logits.mean(), inputs, materialize_grads=True)
    products = [(gradient * states.detach())[0].float() for gradient, states in zip(gradients, inputs, strict=True)]
    if activations:
        patches = torch.stack([product[tower.class_token_count : token_count].sum(dim=1) for product in products]).sum(
            dim=0
        )
        saliency = patches.view(math.isqrt(len(patches)), -1)
    else:
        saliency = adaptive_avg_pool2d(products[0], PIXEL_GRID_SIZE).sum(dim=0)
    saliency = avg_pool2d(saliency[None], 3, stride=1, padding=1)[0].lerp(saliency, UNSMOOTHED_WEIGHT).clamp(min=0)
    return (saliency / saliency.max().clamp(min=1e-12)).cpu().numpy()


def _get_last_norm(tower: ImageTower) -> nn.Module:
    """Return the norm before the last attention. Norms are scale-invariant, so the product at their input is zero."""
    if not tower.class_token_count:
        return tower.final_norm
    return next(module for module in tower.blocks[-1].modules() if isinstance(module, nn.LayerNorm))
