import pytest
import torch

from saledge.training.losses import compute_structure_loss


def create_square_mask():
    mask = torch.zeros(1, 1, 64, 64)
    mask[..., 16:48, 16:48] = 1
    return mask


@pytest.mark.parametrize("mask", [create_square_mask(), torch.zeros(1, 1, 64, 64)])
def test_saturated_logits_have_zero_loss_if_correct_and_finite_loss_if_wrong(mask):
    logits = (mask * 2 - 1) * 200
    assert compute_structure_loss(logits, mask) == pytest.approx(0, abs=1e-5)
    assert compute_structure_loss(-logits, mask) == pytest.approx(201, abs=0.01)


def test_an_error_at_the_edge_has_a_higher_loss_than_one_far_from_it():
    mask = create_square_mask()
    edge, far = (mask * 2 - 1) * 8, (mask * 2 - 1) * 8
    edge[..., 15, 32] = far[..., 2, 32] = 8
    assert compute_structure_loss(edge, mask) > compute_structure_loss(far, mask)
