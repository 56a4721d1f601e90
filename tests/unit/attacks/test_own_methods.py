"""A user's own method: a `Method` subclass or a function, as an object or an import path."""

import hashlib
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.data import create_batch
from support.models import build_cnn, build_vit
from timm.layers import Attention

from benchmarks import ablation
from vea_dist import Attack, InputError
from vea_dist.attacks.method import Method
from vea_dist.attacks.methods.vea_plus import VeaPlus
from vea_dist.options.attack import AttackSettings, reject_unused_options


class FirstSurrogate(Method):
    def compute_direction(self, images):
        return self.ensemble.compute_gradient(0, images)


class IndexAsAttribute(Method):
    index = 0

    def compute_direction(self, images):
        return self.ensemble.compute_gradient(self.index, images)


class IndexAsKeyword(IndexAsAttribute):
    def __init__(self, *, index):
        self.index = self.ensemble.indices[index]


class IndexWithSuperCall(IndexAsAttribute):
    def __init__(self, *args, index=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.index = index


class TransformedGradient(Method):
    transform = None

    def compute_direction(self, images):
        return self.transform(self.ensemble.compute_gradient(0, images))


def run_fgsm(models, images, labels, epsilon, scale=1):
    images.requires_grad_()
    for model in models:
        model.eval().zero_grad()
        F.cross_entropy(model(images), labels).backward()
    return images + scale * epsilon * images.grad.sign()


def create_attack(method, models=None, **settings):
    return Attack(models or [build_vit(0), build_vit(1)], method=method, precision=32, **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"base": "mi+di+ti", "norm": "l2", "epsilon": 2, "targeted": True}]
)
def test_a_subclass_on_the_first_surrogate_equals_ens(settings):
    result = create_attack(FirstSurrogate, steps=2, **settings).run(*create_batch())
    expected = create_attack("ens", [build_vit(0)], steps=2, **settings)(*create_batch())
    assert torch.equal(result.images, expected)
    assert [result.stats.get_pass_counts(index) for index in range(2)] == [(2, 2), (0, 0)]


@pytest.mark.parametrize("method", [IndexAsAttribute, IndexAsKeyword, IndexWithSuperCall])
def test_a_subclass_receives_method_arguments(method):
    result = create_attack(method, method_arguments={"index": 1}, steps=1).run(*create_batch())
    assert [result.stats.get_pass_counts(index) for index in range(2)] == [(0, 0), (1, 1)]
    assert method.index == 0


def test_a_subclass_of_a_builtin_method_takes_its_options_as_arguments():
    actual = create_attack(VeaPlus, method_arguments={"passes": 2})(*create_batch())
    assert torch.equal(actual, create_attack("vea-plus", passes=2)(*create_batch()))


def test_each_ablation_changes_the_result():
    results = [
        create_attack(f"{ablation.__file__}:{name}", method_arguments={"passes": 4})(
            *create_batch(1)
        )
        for name in ablation.CLASS_NAMES
    ]
    assert len({result.numpy().tobytes() for result in results}) == len(results)


def test_a_function_is_projected_and_its_passes_are_counted():
    attack, progress = create_attack(run_fgsm, method_arguments={"scale": 9}, batch_size=2), []
    result = attack.run(*create_batch(), on_progress=progress.append)
    expected = create_attack("ens", steps=1)(*create_batch())
    assert torch.isclose(result.images, expected).float().mean() > 0.995
    assert result.stats.get_pass_counts(0) == result.stats.get_pass_counts(1) == (1, 1)
    assert (result.stats.get_loss_curve(0), progress) == ([], [2, 1])


def test_passes_are_counted_per_image_at_any_batch_size():
    def run(models, images, labels, epsilon):
        repeated = images.repeat(3, 1, 1, 1).requires_grad_()
        for _ in range(2):
            models[0].net(repeated).sum().backward()
        with torch.no_grad():
            models[0](images)
        return images

    result = create_attack(run).run(*create_batch())
    assert [result.stats.get_pass_counts(index) for index in range(2)] == [(7, 6), (0, 0)]
    assert result.failures == {}


def test_a_function_gets_new_copies_with_the_original_layers():
    def run(models, images, labels, epsilon):
        attention = models[0].net.blocks[0].attn
        assert type(attention) is Attention
        assert not attention._forward_hooks
        assert not any(layer.training for layer in models[1].modules())
        attention.register_forward_hook(lambda *_: None)
        next(models[1].parameters()).zero_()
        labels.zero_()
        return run_fgsm(models, images.add_(1), labels, epsilon)

    models, (images, labels) = [build_vit(), build_cnn().train()], create_batch()
    actual = create_attack(run, models, batch_size=1)(images, labels)
    torch.testing.assert_close(actual, (images + 16 / 255).clamp_max(1))
    assert all(map(torch.equal, (images, labels), create_batch()))
    assert models[1].training
    assert torch.equal(models[1][0].weight, build_cnn()[0].weight)
    assert all(weight.requires_grad and weight.grad is None for weight in models[0].parameters())


def test_a_function_gets_the_settings_that_it_names():
    calls = []

    def run(models, images, labels, epsilon, norm, *, targeted, steps=0, **others):
        calls.append((epsilon, norm, targeted, steps, others))
        return images

    settings = {"norm": "l2", "epsilon": 2, "targeted": True, "steps": 7, "seed": 1}
    create_attack(run, method_arguments={"extra": 3}, **settings)(*create_batch())
    assert calls == [(2, "l2", True, 7, {"extra": 3})]


def test_a_targeted_attack_warns_if_the_function_cannot_know(caplog):
    create_attack(run_fgsm, targeted=True)
    assert "no parameter `targeted`" in caplog.text


def test_global_generators_follow_the_seed_and_the_keys():
    def sample(seed, keys):
        samples = []

        def run(models, images, labels, epsilon):
            samples.extend([torch.rand(1).item(), np.random.rand(), random.random()])
            return images

        create_attack(run, [build_cnn()], seed=seed)(*create_batch(1), keys)
        return set(samples)

    state = random.getstate()
    assert sample(0, ["a"]) == sample(0, ["a"])
    assert sample(0, ["a"]).isdisjoint(sample(1, ["a"]) | sample(0, ["b"]))
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda tensor: tensor[0], r"shape \(3, 3, 32, 32\), not .* \(3, 32, 32\)"),
        (lambda tensor: tensor.byte(), "not torch.uint8"),
        (lambda tensor: (tensor,), "not tuple"),
        (lambda tensor: tensor.index_fill(3, torch.tensor([0]), torch.nan), "NaN"),
    ],
)
def test_an_invalid_output_is_an_error_that_names_the_method(transform, message):
    def run_invalid(models, images, labels, epsilon):
        return transform(images)

    with pytest.raises(InputError, match=f"run_invalid.*{message}"):
        create_attack(run_invalid)(*create_batch())
    attack = create_attack(TransformedGradient, method_arguments={"transform": transform}, steps=1)
    with pytest.raises(InputError, match=f"TransformedGradient.*{message}"):
        attack.run(*create_batch())


def test_a_non_finite_gradient_is_a_failure_of_the_image_and_not_of_the_subclass():
    class SquareRoot(torch.nn.Module):
        def forward(self, images):
            return images.sqrt()

    images, labels = create_batch()
    images[1, 0, 0, 0] = 0
    model = torch.nn.Sequential(SquareRoot(), build_cnn())
    result = create_attack(FirstSurrogate, [model], steps=1).run(images, labels)
    assert result.failures == {1: "gradient is not finite"}


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("missing.py:Name", {}, "missing.py does not exist"),
        ("missing_package.module:name", {}, "No module named 'missing_package'"),
        ("math:", {}, "must be file.py:name"),
        (f"{__file__}:run_fgs", {}, "Did you mean 'run_fgsm'"),
        ("math:pi", {}, "math:pi must be a subclass"),
        (dict, {}, "dict must be a subclass"),
        (3, {}, "3 is not one of"),
        (Method, {}, "must define compute_direction"),
        (lambda images: images, {}, r"cannot be called with \(models, images"),
        (run_fgsm, {"scales": 1}, "run_fgsm has no parameter 'scales'. Did you mean 'scale'"),
        (run_fgsm, {"epsilon": 1}, "run_fgsm cannot be called"),
        (IndexAsAttribute, {"indx": 1}, "no parameter 'indx'. Did you mean 'index'"),
        (IndexAsKeyword, {}, "IndexAsKeyword .* missing a required"),
        (IndexWithSuperCall, {"indx": 1}, r"IndexWithSuperCall .* \['indx'\]"),
        ("ens", {"token": "secret"}, "^method_arguments has no effect on method ens"),
    ],
)
def test_an_invalid_method_is_rejected(method, arguments, message):
    with pytest.raises(InputError, match=message):
        create_attack(method, [build_cnn()], method_arguments=arguments)(*create_batch(1))


def test_the_description_follows_the_file_and_hides_the_arguments(tmp_path):
    def describe(**arguments):
        return create_attack(
            f"{file}:Run", [build_cnn()], method_arguments=arguments
        ).describe_method()

    file = tmp_path / "Mine.py"
    file.write_text("def Run(models, images, labels, epsilon, **arguments): return images")
    assert describe() == {
        "method": "Mine.py:Run",
        "base": "",
        "method_version": 1,
        "method_arguments": None,
        "method_source": hashlib.sha256(file.read_bytes()).hexdigest(),
    }
    before = describe(token="secret", size=1)
    assert before == describe(size=1, token="secret") != describe(token="secret", size=2)
    assert "secret" not in str(before)
    file.write_text(file.read_text() + " + 1")
    assert describe()["method_source"] != before["method_source"]


def test_the_description_of_an_object_covers_its_file_and_bound_arguments():
    first, second = (
        create_attack(partial(run_fgsm, scale=scale)).describe_method() for scale in (1, 2)
    )
    assert first["method"] == f"{__name__}:run_fgsm"
    assert first["method_source"] == hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    assert first["method_arguments"] != second["method_arguments"]


def test_a_grid_can_mix_an_own_method_with_a_baseline_without_importing_it():
    runs = [
        AttackSettings(method=method, method_arguments={"scale": 2}, fuse="logits")
        for method in ("ens", "missing.py:run")
    ]
    reject_unused_options(runs)
    for run in runs:
        run.reset_unused_options()
    assert [(run.method_arguments, run.fuse) for run in runs] == [
        ({}, "logits"),
        ({"scale": 2}, "losses"),
    ]
