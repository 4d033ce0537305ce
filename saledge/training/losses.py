"""Losses. Each takes float32 (N, 1, H, W) logits and a mask in 0..1 of the same shape."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from saledge.core.errors import InputError

Loss = Callable[[Tensor, Tensor], Tensor]

SIDE_WEIGHT = 0.3
EDGE_GRID = 32
SATURATED_LOGIT = 20


def compute_structure_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy plus IoU, weighted towards edges and thin parts (Wei et al., F3Net, 2020)."""
    coarse = F.adaptive_avg_pool2d(mask, min(EDGE_GRID, mask.shape[-1]))
    local_mean = F.interpolate(
        F.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False), mask.shape[-2:], mode="bilinear"
    )
    weight = 1 + 4 * (local_mean - mask).abs()
    pixel_axes = (1, 2, 3)
    softplus = logits.relu() - logits.abs().sigmoid().log()  # Far faster on a CPU than F.softplus.
    entropy = ((softplus - logits * mask) * weight).sum(pixel_axes) / weight.sum(pixel_axes)
    predicted = logits.sigmoid() * weight
    overlap = (predicted * mask).sum(pixel_axes)
    union = predicted.sum(pixel_axes) + (mask * weight).sum(pixel_axes) - overlap
    # A margin that scales with the frame keeps the gradient on empty scenes small at any size.
    margin = 0.002 * mask[0].numel()
    return (entropy + 1 - (overlap + margin) / (union + margin)).mean()


def cross_entropy(logits: Tensor, mask: Tensor, *, positive: float = 1) -> Tensor:
    """MCSNet's equation 3, with `positive` as its w_p, averaged over pixels. At 1 it is HANet's."""
    return F.binary_cross_entropy_with_logits(logits, mask, pos_weight=logits.new_tensor(positive))


def bidirectional(
    logits: Tensor,
    mask: Tensor,
    *,
    positive: float = 1,
    foreground: float = 0.5,
    background: float = 0.5,
) -> Tensor:
    """MCSNet's equation 4: the cross-entropy of the map, plus that of the inverted map."""
    forward_loss = cross_entropy(logits, mask, positive=positive)
    return foreground * forward_loss + background * cross_entropy(
        -logits, 1 - mask, positive=positive
    )


LOSSES: dict[str, Loss] = {
    "structure": compute_structure_loss,
    "cross_entropy": cross_entropy,
    "bidirectional": bidirectional,
}


def create_loss(name: str, weights: Mapping[str, float]) -> Loss:
    """The loss of this name, with some of its keyword arguments set."""
    if name not in LOSSES:
        raise InputError(f"no loss {name!r}: choose one of {', '.join(LOSSES)}")
    defaults = LOSSES[name].__kwdefaults__ or {}
    for key in sorted(weights.keys() - defaults.keys()):
        raise InputError(
            f"the {name} loss has no weight {key!r}: it has {', '.join(defaults) or 'none'}"
        )
    return partial(LOSSES[name], **weights)


def ignore_uncertain_pixels(logits: Tensor, mask: Tensor, doubt: float) -> tuple[Tensor, Tensor]:
    """Saturated correct logits wherever the mask is within `doubt` of one half, and a binary mask.

    A teacher's mask is partly blurred and uncertain. A sharper student should not learn that.
    """
    binary = (mask > 0.5).float()
    return logits.where((mask - 0.5).abs() > doubt, (2 * binary - 1) * SATURATED_LOGIT), binary


def compute_total_loss(loss: Loss, outputs: Sequence[Tensor], mask: Tensor) -> Tensor:
    """The loss of the full output, plus that of each side output at its own resolution."""
    total = loss(outputs[0].float(), mask)
    for side in outputs[1:]:
        mask = F.adaptive_avg_pool2d(mask, (side.shape[2], side.shape[3]))
        total = total + SIDE_WEIGHT * loss(side.float(), mask)
    return total
