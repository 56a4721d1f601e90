"""A surrogate whose backward pass torch rejects in deterministic mode."""

import pytest
import torch
from support.data import create_batch, read_json
from support.models import build_cnn, write_model_config

from vea_dist import Attack, audit_targets


def build_nondeterministic_cnn():
    def copy_gradient(gradient):  # `put_` has no deterministic kernel on a CPU either
        return torch.empty_like(gradient).put_(torch.arange(gradient.numel()), gradient)

    def register_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(copy_gradient)

    model = build_cnn()
    model.register_forward_hook(register_hook)
    return model


@pytest.fixture(autouse=True)
def deterministic_mode():
    """Turn on the mode that an attack turns on for a GPU."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_attack_runs_and_restores_the_mode():
    images, labels = create_batch()
    expected, actual = (
        Attack([build_cnn(), model], method="ens", steps=1, precision=32)(images, labels)
        for model in (build_cnn(), build_nondeterministic_cnn())
    )
    assert torch.equal(actual, expected)
    assert torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("surrogate", "is_marked"), [("cnn", False), ("mine", True)])
def test_the_manifest_and_results_are_marked(vea, clean, surrogate, is_marked):
    config = write_model_config(mine={"module": f"{__file__}:build_nondeterministic_cnn"})
    options = {"surrogates": surrogate, "targets": "bright", "method": "ens", "steps": 1}
    output = vea("run", *config, **options, data=clean, out="out")
    manifest = read_json("out/ens_mi/adversarial/manifest.json")
    assert ("not repeatable" in manifest["attack"]["qualifiers"]) == is_marked
    assert ("not repeatable" in read_json("out/ens_mi/results.json")["qualifiers"]) == is_marked
    assert ("mine has no deterministic backward pass" in output) == is_marked


def test_an_audit_is_marked(clean, tmp_path):
    audit_targets(
        data=str(clean),
        targets={"target": build_nondeterministic_cnn()},
        surrogates={"surrogate": build_cnn()},
        epsilons=["1/255"],
        allow_chance=True,
        accelerator="cpu",
        out=str(tmp_path),
    )
    assert "not repeatable" in read_json(tmp_path / "audit.json")["qualifiers"]
