"""Pair adversarial image files with clean images by name."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from vea_dist.data.image_directory import remove_suffix
from vea_dist.errors import InputError, format_truncated_list


def match_names(adversarial_names: Sequence[str], clean_names: Sequence[str]) -> dict[int, str]:
    """Pair names by their path, then by their path without its extension.

    If either side has no subdirectories, the other side's directories are ignored as a last step.

    Args:
        adversarial_names: The relative paths of the adversarial images.
        clean_names: The relative paths of the clean images.

    Returns:
        The adversarial name for each paired index of `clean_names`, in index order.

    Raises:
        InputError: If an adversarial image has no clean image, or a pairing is ambiguous.
    """
    key_functions: list[Callable[[str], str]] = [str, _get_path_stem]
    if any(all("/" not in name for name in names) for names in (adversarial_names, clean_names)):
        key_functions.append(lambda name: posixpath.basename(_get_path_stem(name)))
    indices_by_key: dict[tuple[int, str], list[int]] = defaultdict(list)
    for index, name in enumerate(clean_names):
        for priority, get_key in enumerate(key_functions):
            indices_by_key[priority, get_key(name)].append(index)

    pairs: dict[int, str] = {}
    unmatched = []
    for name in adversarial_names:
        keys = ((priority, get_key(name)) for priority, get_key in enumerate(key_functions))
        indices = next(filter(None, map(indices_by_key.get, keys)), [])
        if not indices:
            unmatched.append(name)
        elif len(indices) > 1:
            candidates = format_truncated_list([clean_names[index] for index in indices])
            raise InputError(f"The adversarial image {name} matches several images: {candidates}.")
        elif (other := pairs.setdefault(indices[0], name)) != name:
            raise InputError(
                f"The adversarial images {other} and {name} both match the clean image "
                f"{clean_names[indices[0]]}."
            )
    if unmatched:
        raise InputError(
            f"{len(unmatched)} adversarial image(s) have no clean image of the same name: "
            f"{format_truncated_list(unmatched)}."
        )
    return dict(sorted(pairs.items()))


def _get_path_stem(name: str) -> str:
    return unicodedata.normalize("NFC", remove_suffix(name))
