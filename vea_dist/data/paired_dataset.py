"""An adversarial dataset, paired by key with the clean images from which it was computed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from vea_dist.data.dataset import SAMPLE_CHECKSUM_PREFIX, ShardDataset
from vea_dist.data.images import Pixels
from vea_dist.data.shard_index import IndexEntry
from vea_dist.errors import InputError, make_class_count_error
from vea_dist.image_size import Size, format_size
from vea_dist.storage import filesystem

REORDER_WINDOW = 1024  # the clean images held in memory if the two stored orders differ


@dataclass
class PairedDataset:
    """Adversarial images, and a dataset that has the clean image for each of their keys.

    Args:
        clean: The clean images.
        adversarial: The adversarial images, with the labels and target classes.
        missing_count: The clean images for which another tool supplied no adversarial image.
        class_count: The labels' class count, if it is known and not in the adversarial manifest.
    """

    clean: ShardDataset
    adversarial: ShardDataset
    missing_count: int = 0
    class_count: int | None = None

    @property
    def common_size(self) -> Size | None:
        """The size of the images, or None if it varies between pairs."""
        is_uniform = len({entry.size for entry in self.adversarial.entries}) == 1
        return self.adversarial.resize_crop.size if is_uniform else None

    def compute_clean_checksum(self) -> str:
        """Return the clean images' checksum. That of an attack's input is verified already."""
        manifest, settings = self.adversarial.manifest, self.adversarial.attack_settings
        if manifest and manifest.attack and settings:
            return settings.data
        return self.clean.compute_checksum()

    def list_qualifiers(self) -> list[str]:
        """List the conditions of the pairing that affect how a success rate must be read."""
        total = len(self.adversarial.entries) + self.missing_count
        text = f"{self.missing_count} of {total} clean images have no adversarial image"
        return [text] if self.missing_count else []

    def validate_classes(self, class_count: int, model_name: str, targeted: bool) -> None:
        """Raise `InputError` unless the labels and the target classes fit a model.

        Args:
            class_count: The model's class count.
            model_name: The model's name, for the error message.
            targeted: Whether every image needs a target class.
        """
        if self.class_count and self.class_count != class_count:
            raise make_class_count_error(model_name, class_count, "The labels", self.class_count)
        self.adversarial.validate_class_count(class_count, model_name)
        for entry in self.adversarial.entries if targeted else ():
            if entry.target is None:
                raise InputError(
                    f"targeted is set, but {entry.name} has no target class. Add a target column "
                    "to the labels file."
                )
            if not 0 <= entry.target < class_count:
                raise InputError(
                    f"The target class {entry.target} of {entry.name} is out of range: "
                    f"{model_name} has the classes 0 to {class_count - 1}."
                )

    def read(self, entries: Sequence[IndexEntry]) -> Iterator[tuple[str, Pixels, Pixels]]:
        """Stream pairs of images. A pair of different sizes raises `InputError`.

        Args:
            entries: The adversarial entries to read, in stored order.

        Returns:
            Each pair's name, clean pixels and adversarial pixels.
        """
        originals = self._read_clean([entry.key for entry in entries])
        for (sample, pixels), clean in zip(self.adversarial.read(entries), originals, strict=True):
            if pixels.shape != clean.shape:
                raise InputError(
                    f"{sample.name} has {format_size(pixels.shape[:2])}, but its clean image has "
                    f"{format_size(clean.shape[:2])}. Pass the images that the attack received, "
                    "after any resizing, as --clean."
                )
            yield sample.name, clean, pixels

    def _read_clean(self, keys: list[str]) -> Iterator[Pixels]:
        entries = self.clean.select_entries(keys)
        if [entry.key for entry in entries] == keys:
            yield from (pixels for _, pixels in self.clean.read(entries))
            return
        for window in batched(keys, REORDER_WINDOW, strict=False):
            decoded = self.clean.read(self.clean.select_entries(window))
            by_key = {sample.key: pixels for sample, pixels in decoded}
            yield from (by_key[key] for key in window)


def open_shard_pairs(adversarial: ShardDataset, clean_location: str | None) -> PairedDataset:
    """Pair adversarial shards with their clean shards.

    Args:
        adversarial: The adversarial dataset.
        clean_location: The value of --clean, or None to use the location in the manifest.

    Returns:
        The pairs. The adversarial images are never resized.
    """
    adversarial = adversarial.without_resizing()
    clean = open_clean_dataset(adversarial, clean_location)
    unpaired_count = len(clean.entries) - len(
        clean.select_entries(entry.key for entry in adversarial.entries)
    )
    # `vea attack` selects its images before it attacks them, so it cannot omit failures.
    return PairedDataset(clean, adversarial, 0 if adversarial.attack_settings else unpaired_count)


def get_relative_location(clean_source: str, output_directory: str) -> str | None:
    """Return `clean_source` relative to `output_directory`, or None unless both are local."""
    if filesystem.is_local(clean_source) and filesystem.is_local(output_directory):
        return os.path.relpath(*map(filesystem.make_absolute, (clean_source, output_directory)))
    return None


def open_clean_dataset(adversarial: ShardDataset, clean_location: str | None) -> ShardDataset:
    """Open the clean counterpart of an adversarial dataset, and verify its checksum.

    Args:
        adversarial: The adversarial dataset.
        clean_location: The value of --clean, or None to use the location in the manifest.

    Returns:
        The clean dataset, resized as it was for the attack.
    """
    manifest, settings = adversarial.manifest, adversarial.attack_settings
    indexer = adversarial.indexer
    if manifest is None or manifest.attack is None or settings is None:
        if clean_location is None:
            raise InputError(
                f"{adversarial.location} has no attack manifest. Pass the directory that "
                f"`vea attack` wrote, or pass the clean shards with --clean."
            )
        return ShardDataset.open(clean_location, adversarial.resize_crop.size, indexer=indexer)

    candidates = [clean_location or manifest.attack.clean]
    relative_path = manifest.attack.clean_relative
    if not clean_location and relative_path and filesystem.is_local(adversarial.location):
        directory = filesystem.make_absolute(adversarial.directory or ".")
        resolved = os.path.normpath(filesystem.join(directory, relative_path))
        candidates = list(dict.fromkeys([resolved, *candidates]))
    attacked = adversarial
    # A sample's checksum covers all of the attack's images, also if only some are selected here.
    if len(adversarial.entries) < manifest.count and settings.data.startswith(
        SAMPLE_CHECKSUM_PREFIX
    ):
        attacked = ShardDataset.open(adversarial.directory or ".", indexer=indexer)
    keys = {entry.key for entry in attacked.entries}
    for location in candidates:
        try:
            clean = ShardDataset.open(location, settings.size, settings.crop, indexer)
            entries = [entry for entry in clean.entries if entry.key in keys]
            checksum = clean.compute_checksum(entries, settings.data)
        except InputError as error:
            problem = str(error)
            continue
        if checksum == settings.data:
            return clean
        problem = f"the checksum of {location} differs from that of the attack's input."
    raise InputError(f"Cannot find the clean images: {problem} Pass their location as --clean.")
