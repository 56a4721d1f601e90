"""On a CUDA device, with no downloads and few libraries.

benchmarks/gpu.sh runs these.
"""

import os
import subprocess
import sys

import pytest
import torch
from support.data import create_batch
from support.models import VALUES, build_vit, get_short_settings

from vea_dist import Attack, load_model
from vea_dist.attacks.methods import METHODS
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.surrogate import Surrogate

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

PAPER_SURROGATES = [
    "vit_base_patch16_224",
    "pit_b_224",
    "deit_base_distilled_patch16_224",
    "visformer_small",
]


@pytest.fixture(params=[False, True], ids=["torch", "flash"])
def flash(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr("vea_dist.runtime.policy._has_triton", lambda: False)
    return request.param


@pytest.mark.parametrize("method", ["ens", "svre", "adaea", "smer", "vea-plus"])
def test_gpu_matches_cpu(method):
    results = [
        Attack(
            [build_vit(0), build_vit(1)],
            **get_short_settings(method, 3),
            base="mi+di+ti",
            precision=64,
            device=device,
        )(*create_batch())
        for device in ("cpu", "cuda")
    ]
    torch.testing.assert_close(*results, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("precision", "flash"), [("auto", 0), ("auto", 1), ("32", 0)], indirect=["flash"]
)
@pytest.mark.parametrize("method", METHODS)
def test_paper_surrogates_are_deterministic_and_within_the_budget(method, precision, flash):
    models = [load_model(name, pretrained=False).cuda() for name in PAPER_SURROGATES]
    pixels = torch.randint(256, (4, 3, 224, 224), dtype=torch.uint8, device="cuda")
    base = {} if method in ("noise", "pgd") else {"base": "mi+di"}
    attack = Attack(models, **get_short_settings(method, 1), **base, precision=precision)
    first, second = (attack.on_bytes(pixels, [0, 1, 2, 3], list("abcd")) for _ in range(2))
    assert torch.equal(first, second)
    assert 0 < (first.int() - pixels).abs().max() <= 16
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", PAPER_SURROGATES)
def test_in_bf16_each_augmentation_is_close_to_float32(name, flash):
    torch.manual_seed(0)
    model, images = load_model(name, pretrained=False).cuda(), torch.rand(4, 3, 224, 224).cuda()
    torch.optim.swa_utils.update_bn([images], model)  # or Visformer's activations keep growing
    fast, exact = (
        Surrogate(model, name, ExecutionPolicy.from_device(images.device, precision), tuple(VALUES))
        for precision in ("auto", 32)
    )
    assert fast.policy.use_flash_attention == flash
    for strategy, values in VALUES.items():
        gradients = []
        for surrogate in (fast, exact):
            inputs = images.clone().requires_grad_()
            with surrogate.policy.deterministic_context():
                logits = surrogate.forward_augmented(inputs, strategy, values, 0)
                gradients += torch.autograd.grad(logits[:, 0].sum(), inputs)
        error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
        assert error < 0.2, strategy


def test_attention_falls_back_to_torch_without_a_c_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    program = """
import vea_dist
from support import data, models
attack = vea_dist.Attack([models.build_vit(num_heads=1)], steps=1, device="cuda")
attack(*data.create_batch())
assert not attack.policy.use_flash_attention
"""
    overrides = {
        "PATH": "",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | overrides, check=True)


def test_models_on_the_gpu_take_images_on_the_cpu():
    assert (
        Attack([build_vit(0).cuda(), build_vit(1)], steps=1)(*create_batch()).device.type == "cpu"
    )


def test_a_function_gets_copies_of_the_models_on_the_gpu():
    def run_fgsm(models, images, labels, epsilon):
        torch.nn.functional.cross_entropy(models[0](images.requires_grad_()), labels).backward()
        return images + epsilon * images.grad.sign()

    model = build_vit()
    result = Attack(model, method=run_fgsm, device="cuda").run(*create_batch())
    assert result.stats.get_pass_counts(0) == (1, 1)
    assert next(model.parameters()).is_cpu


def test_compiling_keeps_every_augmentation():
    results = [
        Attack([build_vit()], steps=2, precision=32, device="cuda", compile=is_compiled)(
            *create_batch()
        )
        for is_compiled in (False, True)
    ]
    assert (results[0] == results[1]).float().mean() > 0.99
