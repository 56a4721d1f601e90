"""A network with its preprocessing and its output convention."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vea_dist.errors import InputError, format_offset_hint
from vea_dist.kernels.resample import resize
from vea_dist.models.outputs import ActivationRecorder, is_probability_distribution, select_scores


class Classifier(nn.Module):
    """A network that takes images in [0, 1] of any size, and returns one logit per class.

    Args:
        net: The network.
        name: The model's name, for messages.
        size: The (height, width) to resize images to. None keeps their size.
        interpolation: The resizing mode of `F.interpolate`, such as "bilinear" or "bicubic".
        mean: Subtracted from the images: one value, or one per channel.
        std: Divides the images after that.
        channels: 1 converts colour images to grey, as Pillow's mode "L" does.
        is_bgr: Whether to reverse the channel order, after `mean` and `std`.
        class_names: The name of each class, after `class_offset`, if the model's metadata has them.
        class_offset: The number of leading logits to discard.
        output: The index or key of the logits, if `net` returns several outputs.
        logit_count: The number of logits, which identifies them among several outputs.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        name: str,
        size: tuple[int, int] | None = None,
        interpolation: str = "bilinear",
        mean: Sequence[float] | float = 0.0,
        std: Sequence[float] | float = 1.0,
        channels: int = 3,
        is_bgr: bool = False,
        class_names: list[str] | None = None,
        class_offset: int = 0,
        output: int | str | None = None,
        logit_count: int | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.name = name
        self.size, self.channels = size, channels
        self.interpolation, self.is_bgr = interpolation, is_bgr
        self.class_names = class_names
        self.class_offset, self.output, self.logit_count = class_offset, output, logit_count
        self.defence: Callable[[Tensor], Tensor] | None = None  # of a defended surrogate
        # Both are set by `detect_conventions`.
        self.input_dtype: torch.dtype | None = None
        self.output_type: Literal["logits", "activation", "probabilities"] = "logits"
        device = next(chain(net.parameters(), net.buffers()), torch.empty(0)).device
        self.mean, self.std = (create_channel_buffer(values, device) for values in (mean, std))
        self.training = net.training

    def forward(self, images: Tensor) -> Tensor:
        """Map images in [0, 1], shape (B, 3, H, W), to logits, shape (B, classes)."""
        recorder = ActivationRecorder() if self.output_type == "activation" else None
        logits = self._compute_scores(images, recorder)
        if recorder and (recorded := recorder.find_logits(logits)) is not None:
            logits = recorded
        elif self.output_type == "probabilities":
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        if logits.numel() == len(images):  # one logit z for two classes is the pair (0, z)
            logits = F.pad(logits.reshape(-1, 1), (1, 0))
        elif logits.ndim == 1 and len(images) == 1:  # squeeze() has removed the batch dimension
            logits = logits[None]
        return logits[:, self.class_offset :].to(images.device)

    @torch.no_grad()
    def detect_conventions(self, images: Tensor) -> None:
        """Set `input_dtype` and `output_type` from a forward pass on `images`."""
        recorder = ActivationRecorder()
        try:
            scores = self._compute_scores(images, recorder)
        except RuntimeError:
            dtypes = [weight.dtype for weight in self.parameters() if weight.is_floating_point()]
            if not dtypes or dtypes[0] == images.dtype:
                raise
            self.input_dtype = dtypes[0]
            scores = self._compute_scores(images, recorder)
        if not scores.is_floating_point():
            raise InputError(f"{self.name} returns {scores.dtype}, not floating-point logits.")
        if recorder.find_logits(scores) is not None:
            self.output_type = "activation"
        elif is_probability_distribution(scores):
            self.output_type = "probabilities"

    def _compute_scores(self, images: Tensor, recorder: ActivationRecorder | None) -> Tensor:
        images = images.to(self.mean.device)
        if self.defence:
            images = self.defence(images)
        if self.channels == 1 and images.shape[1] == 3:
            red, green, blue = images.split(1, dim=1)
            # ITU-R 601 luma, in a form that is exact for grey images.
            images = green + 0.299 * (red - green) + 0.114 * (blue - green)
        if self.size:
            images = resize(images, self.size, self.interpolation)
        inputs = ((images - self.mean) / self.std).to(self.input_dtype or images.dtype)
        with recorder or nullcontext():
            output = self.net(inputs.flip(1) if self.is_bgr else inputs)
        return select_scores(output, self.name, self.output, self.logit_count)


def create_channel_buffer(values: Sequence[float] | float, device: torch.device) -> Tensor:
    """Return a float32 buffer of one or three `values`, shape (1, C, 1, 1)."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1, 1))


def wrap_model(model: nn.Module, name: str) -> Classifier:
    """Return a new `Classifier` that runs `model` itself, not a copy of its layers."""
    return copy.copy(model) if isinstance(model, Classifier) else Classifier(model, name=name)


def set_evaluation_mode[Model: nn.Module](model: Model) -> Model:
    """Put `model` in evaluation mode, even if it overrides `train`, and return it."""
    for module in model.modules():
        module.training = False
    with suppress(NotImplementedError):  # a module from torch.export has a fixed mode
        model.eval()
    return model


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore each of its modules' modes on exit."""
    modes = {module: module.training for module in model.modules()}
    if not any(modes.values()):
        yield
        return
    set_evaluation_mode(model)
    try:
        yield
    finally:
        with suppress(NotImplementedError):
            model.train()  # some layers drop their caches here
        for module, training in modes.items():
            module.training = training


def get_common_class_count(counts: Mapping[str, int]) -> int:
    """Return the class count in `counts`, by model name. Raise `InputError` if they differ."""
    if len(distinct := set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(
            f"The models differ in their classes: {found}.{format_offset_hint(*distinct)}"
        )
    return distinct.pop()
