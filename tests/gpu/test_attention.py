"""The Triton attention kernels against plain torch, on a GPU and in Triton's interpreter."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import timm
import torch
from support.data import create_batch
from support.models import VALUES, build_vit

pytest.importorskip("triton")

from vea_dist.kernels.attention import FlashAttentionFunction
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.surrogate import Surrogate

SCALE = 0.2


def compute_reference_attention(qkv, scale, score_scale, gradient_scale):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    probabilities = (q @ k.mT * scale).softmax(-1)
    probabilities = probabilities.detach().lerp(probabilities, gradient_scale) * (
        1 if score_scale is None else score_scale
    )
    return (probabilities @ v).transpose(1, 2).flatten(2)


def check_kernel(tokens, heads, head_dim, tolerance, **tensor_options):
    torch.manual_seed(0)
    qkv = torch.randn(2, tokens, 3, heads, head_dim, **tensor_options)
    score_scale = torch.rand(heads, tokens, tokens, **tensor_options) * 2 - 0.5
    d_out = torch.randn(2, tokens, heads * head_dim, **tensor_options)

    def compute_output_and_gradients(attend, x, *arguments):
        out = attend(x.requires_grad_(), SCALE, *arguments)
        return [out, *torch.autograd.grad(out, x, d_out.to(out))[0].unbind(2)]

    for arguments in [(None, 1.0), (score_scale, 1.0), (None, 0.4)]:
        actual_tensors = compute_output_and_gradients(
            FlashAttentionFunction.apply, qkv.clone(), *arguments
        )
        for actual, expected in zip(
            actual_tensors,
            compute_output_and_gradients(compute_reference_attention, qkv.double(), *arguments),
            strict=True,
        ):
            assert (actual - expected).norm() < tolerance * expected.norm()
    # Logits so far below zero that a padded key's score would overflow.
    shifted_qkv = qkv + torch.tensor([5, -5, 0], **tensor_options)[:, None, None]
    assert all(
        tensor.isfinite().all()
        for tensor in compute_output_and_gradients(
            FlashAttentionFunction.apply, shifted_qkv, None, 1.0
        )
    )


def test_kernels_match_the_reference_in_the_interpreter():
    pytest.importorskip("triton", "3.8", reason="Triton 3.6's interpreter fails on recent numpy")
    # Triton reads the variable as it is imported.
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "shape", [(197, 12, 64), (962, 4, 64), (128, 1, 64), (49, 6, 128), (17, 3, 32)]
)
def test_kernels_match_the_reference_on_a_gpu(shape):
    check_kernel(*shape, tolerance=0.01, device="cuda", dtype=torch.bfloat16)


def check_surrogate(model):
    gradients = []
    for use_flash in (True, False):
        surrogate = Surrogate(
            model.eval(),
            "model",
            ExecutionPolicy.from_device(torch.device("cpu"), 32),
            tuple(VALUES),
        )
        x = create_batch(2)[0].requires_grad_()
        with mock.patch.object(ExecutionPolicy, "use_flash_attention", use_flash):
            logits = [
                surrogate.forward_augmented(x, strategy, values, 0)
                for strategy, values in VALUES.items()
            ]
        gradients.append([torch.autograd.grad(tensor[:, 0].sum(), x)[0] for tensor in logits])
    for actual, expected in zip(*gradients, strict=True):
        assert 0 < (actual - expected).norm() < 1e-4 * expected.norm()


if __name__ == "__main__":
    check_surrogate(build_vit(embed_dim=128))
    check_surrogate(timm.create_model("visformer_small", img_size=32, depth=(1, 1, 1)))
    check_kernel(70, 2, 32, tolerance=1e-5, dtype=torch.float32)
    check_kernel(33, 1, 128, tolerance=1e-5, dtype=torch.float32)
