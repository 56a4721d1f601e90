"""Image sizes: one integer for a square, and otherwise (height, width)."""

from collections.abc import Sequence

from vea_dist.errors import InputError

Size = int | tuple[int, int]


def normalize_size(size: int | Sequence[int]) -> Size:
    """Return the canonical form of `size`, in which a square is one integer."""
    sides = [size] if isinstance(size, int) else list(size)
    if len(sides) not in (1, 2):
        raise InputError(f"size must be one integer or [HEIGHT, WIDTH], not {sides}.")
    return sides[0] if sides[0] == sides[-1] else (sides[0], sides[1])


def get_height_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def format_size(size: Size) -> str:
    height, width = get_height_width(size)
    return f"{height}x{width} pixels" + " (height x width)" * (height != width)
