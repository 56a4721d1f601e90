"""The options that describe one model. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vea_dist.errors import InputError
from vea_dist.image_size import Size, normalize_size
from vea_dist.options.fields import BaseOptions, option


@dataclass(kw_only=True)
class ModelSpec(BaseOptions):
    """An entry under `models:`. Omitted values come from the architecture's metadata."""

    architecture: str | None = option(
        None, "A timm name, an hf-hub: id, torchvision:NAME, or transformers:ID or DIRECTORY."
    )
    module: str | None = option(None, "package.module:callable, or file.py:callable.")
    arguments: dict[str, Any] = option({}, "Keyword arguments for the model's constructor.")
    checkpoint: str | None = option(None, "Weights: safetensors or a torch state dict.")
    pretrained: bool = option(True, "False gives random weights.")
    size: int | list[int] | None = option(
        None, "The model's input size in pixels: one integer, or [HEIGHT, WIDTH].", minimum=1
    )
    channels: int | None = option(None, "1 for a model of grey images.", minimum=1, maximum=3)
    mean: list[float] | float | None = option(None, "Subtracted from pixels in [0, 1].")
    std: list[float] | float | None = option(None, "Divides the pixels after mean is subtracted.")
    classes: int | None = option(None, "The number of logits that the model returns.", minimum=2)
    class_offset: int = option(0, "Leading logits to discard: 1 for 1001 logits.", minimum=0)
    output: int | str | None = option(None, "The index or key of the logits among several outputs.")
    group: Literal["vit", "cnn"] | None = option(None, "The group for mean success rates.")
    # Not an option: a torch module in memory, given through the Python API.
    instance: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.size, list):
            normalize_size(self.size)
        if self.channels == 2:
            raise InputError("channels must be 1 or 3, not 2.")
        if self.architecture and self.module:
            raise InputError("Set either architecture or module, not both.")
        if self.instance is not None and (self.architecture or self.module or self.checkpoint):
            raise InputError("A model in memory cannot have architecture, module or checkpoint.")
        for name, value in {"mean": self.mean, "std": self.std}.items():
            if value is None:
                continue
            values = [value] if isinstance(value, int | float) else value
            if len(values) not in (1, 3) or max(values) > 1:
                raise InputError(f"{name} must be 1 or 3 numbers of at most 1, not {value}.")
            if len(values) == 3 and self.channels == 1:
                raise InputError(f"{name} must be one number for channels=1, not {value}.")
            if name == "std" and min(values) <= 0:
                raise InputError(f"std must be above 0, not {value}.")

    @property
    def input_size(self) -> Size | None:
        return None if self.size is None else normalize_size(self.size)
