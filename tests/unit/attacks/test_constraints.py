"""The norm constraints on uint8 images."""

from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.data import create_batch
from support.models import SIZE

from vea_dist.attacks.constraints import L2Constraint, LinfConstraint


def create_all_intensity_levels():
    return torch.arange(3 * SIZE * SIZE).remainder(256).to(torch.uint8).view(1, 3, SIZE, SIZE)


def test_an_integer_budget_is_reached_exactly():
    clean = create_all_intensity_levels()
    for levels, sign in product(range(1, 255), (1, -1)):
        constraint = LinfConstraint(levels / 255)
        stored = constraint.quantize_to_uint8(
            constraint.project(clean / 255 + sign, clean / 255), clean
        )
        assert torch.equal(stored.int(), (clean.int() + sign * levels).clamp(0, 255))


@given(st.floats(0, 0.999), st.integers(0, 1000))
def test_linf_holds_on_bytes_for_any_epsilon(epsilon, seed):
    clean, noise = create_all_intensity_levels(), create_batch(1, seed)[0] * 2 - 1
    stored = LinfConstraint(epsilon).quantize_to_uint8(
        LinfConstraint(epsilon).project(clean / 255 + noise, clean / 255), clean
    )
    assert (stored.int() - clean).abs().max() <= int(epsilon * 255 + 1e-9)


@given(st.floats(0.02, 10), st.integers(0, 1000))
def test_l2_on_bytes_is_within_the_budget_and_close_to_it(epsilon, seed):
    clean, noise, constraint = (
        create_all_intensity_levels(),
        create_batch(1, seed)[0] * 2 - 1,
        L2Constraint(epsilon),
    )
    inputs = constraint.project(clean / 255 + noise, clean / 255)
    length = (constraint.quantize_to_uint8(inputs, clean).double() - clean).norm() / 255
    assert 0.95 * (inputs - clean / 255).norm() <= length <= epsilon
