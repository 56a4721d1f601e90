"""Selects the precision, kernels and determinism settings for a device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from vea_dist.errors import InputError

# Under int8, tensors are float32, and are quantised within the linear layers of transformer blocks.
PRECISIONS = {
    "int8": torch.float32,
    "bf16": torch.bfloat16,
    "32": torch.float32,
    "64": torch.float64,
}


@dataclass(frozen=True)
class ExecutionPolicy:
    """The device, precision and kernels that a model runs with.

    Attributes:
        device: The device to run on.
        precision: A key of `PRECISIONS`.
        compile: Whether to use `torch.compile`.
        steps: The attack steps per batch, which determine whether packing weights pays off.
        rewrite: False keeps every layer and memory layout unchanged.
        deterministic: False allows kernels whose results vary between runs.
    """

    device: torch.device
    precision: str
    compile: bool = False
    steps: int = 1
    rewrite: bool = True
    deterministic: bool = True

    @classmethod
    def from_device(
        cls,
        device: torch.device,
        precision: str | int = "auto",
        compile: bool = False,
        steps: int = 1,
        allows_int8: bool = False,
    ) -> "ExecutionPolicy":
        """Return a policy. "auto" prefers bf16, then int8 if `allows_int8`, then 32."""
        if precision == "auto":
            fallback = "int8" if allows_int8 and has_int8(device) else "32"
            precision = "bf16" if _has_fast_bf16(device) else fallback
        if str(precision) not in PRECISIONS:
            raise InputError(f"precision: {precision!r} is not one of auto, int8, bf16, 32, 64.")
        if precision == "int8" and not has_int8(device):
            raise InputError(f"precision int8 needs an x86 CPU with AVX2, which {device} is not.")
        return cls(device, str(precision), compile, steps)

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type of linear layers, convolutions and the tokens of the paper's surrogates."""
        return PRECISIONS[self.precision]

    @property
    def dtype(self) -> torch.dtype:
        """The type of images, losses and the attack's update."""
        return torch.promote_types(self.matmul_dtype, torch.float32)

    @property
    def use_fused_attention(self) -> bool:
        # In bf16 on a CPU, two matrix multiplications are four times as fast as the fused kernel.
        return not (self.device.type == "cpu" and self.precision == "bf16")

    @property
    def uses_tensor_cores(self) -> bool:
        return self.device.type == "cuda" and self.precision == "bf16"

    @property
    def use_flash_attention(self) -> bool:
        """Whether attention runs in the Triton kernels of `kernels.attention`."""
        is_eligible = self.uses_tensor_cores and not self.compile
        return is_eligible and _has_fast_bf16(self.device) and _has_triton()

    @property
    def autocast_upcasts_layer_norm(self) -> bool:
        """Whether autocast would run a LayerNorm in float32."""
        return self.uses_tensor_cores

    @property
    def use_dense_convolution(self) -> bool:
        """Whether a block-diagonal dense convolution is faster than a grouped one."""
        return self.uses_tensor_cores

    @property
    def use_channels_last(self) -> bool:
        # oneDNN reorders any other layout around each convolution, and in bf16 so does cuDNN.
        return self.rewrite and (self.device.type == "cpu" or self.precision == "bf16")

    @property
    def needs_batch_norm_workaround(self) -> bool:
        # CPU BatchNorm2d computes a wrong gradient at batch size 1 if grad_output is not
        # contiguous.
        return self.device.type == "cpu"

    @cached_property
    def use_onednn_linear(self) -> bool:
        # torch multiplies float32 matrices with MKL, which does not use AVX-512 on AMD. Without
        # AVX-512, MKL is faster. In bf16, torch adds the bias in a separate pass over the output.
        if self.device.type != "cpu" or not torch.backends.mkl.is_available() or self.compile:
            return False
        if self.precision == "bf16":
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return self.precision != "64" and bool(torch.cpu.get_capabilities().get("avx512_f"))

    @property
    def use_packed_weights(self) -> bool:
        # Packing makes two more copies of each weight, which pays off after a few passes. In
        # float32 the copies would take gigabytes.
        return self.use_onednn_linear and self.precision == "bf16" and self.steps >= 5

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    @contextmanager
    def deterministic_context(self) -> Iterator[None]:
        """Enable gradients and deterministic kernels, and restore the caller's modes on exit."""
        on_gpu = self.device.type == "cuda"
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(torch.random.fork_rng([self.device] if on_gpu else []))
            stack.enter_context(_force_ieee_float32())
            if on_gpu or not self.deterministic:
                stack.enter_context(_set_deterministic_mode(self.deterministic))
            if self.compile:
                stack.enter_context(_configure_compiler())
            yield


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Emulated bf16 is slower than float32.
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def has_int8(device: torch.device) -> bool:
    is_onednn_cpu = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return is_onednn_cpu and bool(torch.cpu.get_capabilities().get("avx2"))


@cache
def _has_triton() -> bool:
    """Return whether Triton's driver starts. It needs a C compiler, which many containers lack."""
    try:
        from triton.runtime import driver

        return driver.active.get_current_target().backend == "cuda"
    except Exception:  # each missing dependency raises a different exception
        return False


@contextmanager
def _configure_compiler() -> Iterator[None]:
    with (
        # All variants run the same functions, each with different shapes.
        torch._dynamo.config.patch(recompile_limit=128),
        # AdaEA backpropagates through one forward pass twice.
        torch._functorch.config.patch(donated_buffer=False),
    ):
        yield


@contextmanager
def _force_ieee_float32() -> Iterator[None]:
    """Turn off TF32 and bf16 in float32 operations, however the caller has turned them on."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        # Parents come first, so that a flag that only inherits its value is never set.
        for flags in (
            *(backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn),
            *(mkldnn.matmul, mkldnn.conv, mkldnn.rnn),
        ):
            if flags.fp32_precision != "ieee":
                stack.enter_context(_set_attribute(flags, "fp32_precision", "ieee"))
        yield


@contextmanager
def _set_attribute(target: object, name: str, value: object) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


@contextmanager
def _set_deterministic_mode(mode: bool) -> Iterator[None]:
    """Forbid or allow kernels whose summation order varies, which can flip a gradient's sign."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(mode)
    try:
        with (
            _set_attribute(torch.utils.deterministic, "fill_uninitialized_memory", False),
            _set_attribute(torch.backends.cudnn, "benchmark", False),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
