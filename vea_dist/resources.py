"""The locations of the shipped configs and SLURM scripts."""

from pathlib import Path
from typing import Literal


def get_resource_directory(name: Literal["configs", "slurm"]) -> Path:
    """Locate a resource directory: inside the package in a wheel, beside it in a clone.

    Args:
        name: The directory's name.

    Returns:
        Its absolute path.
    """
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
