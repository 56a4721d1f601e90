"""Extracts the logits from a network's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vea_dist.errors import InputError


def select_scores(
    output: object, model_name: str, key: int | str | None, logit_count: int | None
) -> Tensor:
    """Return the class scores among a network's outputs.

    Args:
        output: A tensor, a sequence, a mapping, or an object with the attribute `logits`.
        model_name: For error messages.
        key: The index or name of the scores, if the user gave one.
        logit_count: The expected number of scores for each image, if it is known.

    Raises:
        InputError: If no output, or more than one, could be the scores.
    """
    if isinstance(output, Tensor) and key is None:
        return output
    candidates = _list_tensors(output)
    if key is None and "logits" in candidates:
        return candidates["logits"]
    if key is not None:
        tensors = list(candidates.values())
        indexed: dict[Any, Tensor] = dict(enumerate(tensors * 2, start=-len(tensors)))
        matches = [table[key] for table in (candidates, indexed) if key in table][:1]
    else:
        matches = [tensor for tensor in candidates.values() if tensor.ndim in (1, 2)]
        matches = [tensor for tensor in matches if logit_count in (None, tensor[0].numel())]
    # Outputs of one shape are the logits and, after them, the auxiliary logits.
    if len({tensor.shape for tensor in matches}) == 1:
        return matches[0]
    shapes = ", ".join(f"{name!r}: {tuple(tensor.shape)}" for name, tensor in candidates.items())
    raise InputError(
        f"Cannot identify the logits of {model_name}, which returns a {type(output).__name__} "
        f"with the tensors {{{shapes}}}. Set `output` in its entry under `models` to the index or "
        f"key of the logits, or wrap it in a module that returns the logits alone."
    )


def _list_tensors(output: Any) -> dict[Any, Tensor]:
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif isinstance(output, list | tuple):
        output = dict(enumerate(output))
    elif not isinstance(output, Mapping):
        output = {"logits": getattr(output, "logits", None)} | getattr(output, "__dict__", {})
    return {key: value for key, value in output.items() if isinstance(value, Tensor)}


def is_probability_distribution(scores: Tensor) -> bool:
    """Return whether every row of `scores` is non-negative and sums to 1, or to 100 (percent)."""
    if scores.ndim != 2 or scores.shape[1] < 2:
        return False
    tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps)
    errors = ((scores.double().sum(1) / total - 1).abs().max() for total in (1, 100))
    return bool((scores >= 0).all() and min(errors) < tolerance)


class ActivationRecorder(TorchFunctionMode):
    """Records the inputs of softmax and sigmoid, whose outputs saturate and lose the gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_activation = getattr(func, "__name__", None) in ("softmax", "sigmoid")
        if is_activation and args and result.squeeze().ndim <= 2:
            self._calls.append((args[0], result))
        return result

    def find_logits(self, scores: Tensor) -> Tensor | None:
        """Return the input of the activation that produced `scores`, or None if none did."""
        for logits, result in self._calls:
            if (result.data_ptr(), result.numel()) == (scores.data_ptr(), scores.numel()):
                return logits.reshape_as(scores)
        for logits, result in self._calls[-1:]:  # the scores may be clamped, cast or sliced
            if result.ndim == scores.ndim == 2 and len(result) == len(scores):
                leading = result[:, : scores.shape[1]].to(scores.dtype)
                if leading.shape == scores.shape and torch.allclose(leading, scores, atol=1e-4):
                    return logits[:, : scores.shape[1]]
        return None
