"""Batch size estimation, and retries with a smaller batch when memory runs out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vea_dist.errors import InputError
from vea_dist.runtime.memory import get_free_bytes

# Larger batches are no faster, and on a CPU they exceed the cache.
MAX_BATCH_SIZES = {"cpu": 8, "cuda": 128}


def get_max_batch_size(device: torch.device) -> int:
    """Return the largest batch size that is chosen automatically on `device`."""
    return MAX_BATCH_SIZES.get(device.type, MAX_BATCH_SIZES["cpu"])


def estimate_batch_size(
    models: Sequence[Callable[[Tensor], Tensor]], image: Tensor, process_count: int = 1
) -> int:
    """Return the largest power of two at which all activations fit in half of the free memory.

    Args:
        models: Functions from images to logits.
        image: One image, shape (1, C, H, W).
        process_count: The number of processes that share the host's memory.
    """
    storage_sizes: dict[int, int] = {}

    def record_activation(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # weights are frozen
            storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    bytes_per_image = 1
    for model in models:
        storage_sizes.clear()
        with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
            model(image.detach().requires_grad_())
        bytes_per_image += sum(storage_sizes.values())
    size, available = get_max_batch_size(image.device), get_free_bytes(image.device, process_count)
    while size > 1 and size * bytes_per_image > available / 2:
        size //= 2
    return size


class AdaptiveBatcher:
    """Runs a function in batches, and permanently halves the batch size when memory runs out.

    Args:
        size: The initial batch size.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, function: Callable[[slice], Tensor], count: int) -> Tensor:
        """Call `function` on consecutive slices of `range(count)`, and concatenate the results."""
        results: list[Tensor] = []
        start = 0
        while start < count:
            size = min(self.size, count - start)
            try:
                results.append(function(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if self.size == 1:  # not `size`: one image's passes may have been stacked
                    raise InputError("Out of memory, even with batch_size=1.") from error
                self.size = max(1, size // 2)
        return torch.cat(results)


def _is_out_of_memory(error: RuntimeError) -> bool:
    # The CPU allocator has no exception class of its own.
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
