"""Open another tool's directory of adversarial images, with its clean images and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vea_dist.data import image_directory, labels
from vea_dist.data.class_index import ClassIndex
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.directory_dataset import DirectoryDataset, inspect_files, is_image_directory
from vea_dist.data.directory_source import DirectorySource
from vea_dist.data.export_names import create_file_names
from vea_dist.data.image_source import read_classes
from vea_dist.data.labels import ImageLabel
from vea_dist.data.name_matching import match_names
from vea_dist.data.paired_dataset import PairedDataset
from vea_dist.data.shard_index import IndexEntry
from vea_dist.data.shard_indexer import ShardIndexer
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem
from vea_dist.storage.json_document import hash_json


@dataclass(frozen=True)
class LabelSource:
    """The locations of the labels file and of the class list. Either may be None."""

    labels: str | None
    classes: str | None


def open_directory_pairs(
    location: str,
    clean_location: str | None,
    label_source: LabelSource | None,
    allow_missing: bool,
    indexer: ShardIndexer | None = None,
) -> PairedDataset:
    """Pair a directory of adversarial images with clean images by name.

    Args:
        location: The directory of adversarial images.
        clean_location: A directory of clean images, or clean shards.
        label_source: The labels and classes, or None if labels are not needed.
        allow_missing: Whether a clean image may have no adversarial image.
        indexer: Indexes shards, and divides the validation of the files among the ranks.

    Returns:
        The pairs. Their keys are those that `vea prepare` gives the clean images.
    """
    if clean_location is None:
        raise InputError(f"{location} is a directory of images. Pass the clean images as --clean.")
    names, _ = image_directory.find_images(location)
    shards, indexer = None, indexer or ShardIndexer()
    if is_image_directory(clean_location):
        clean_names, _ = image_directory.find_images(clean_location)
        clean_entries = [
            IndexEntry(filesystem.join(clean_location, name), key, name, None, None)
            for name, key in zip(clean_names, image_directory.create_keys(clean_names), strict=True)
        ]
    else:
        shards = ShardDataset.open(clean_location, indexer=indexer).without_resizing()
        clean_entries, file_names = shards.entries, create_file_names(shards.entries)
        clean_names = [file_names[entry.key] for entry in clean_entries]

    pairs = match_names(names, clean_names)
    missing = [entry.name for index, entry in enumerate(clean_entries) if index not in pairs]
    if missing and not allow_missing:
        raise InputError(
            f"{location} has no adversarial image for {len(missing)} of {len(clean_entries)} clean "
            f"images: {format_truncated_list(missing)}. Omitting failed attacks inflates the "
            "success rate. If only a subset was attacked, pass --allow-missing."
        )
    names, paired_entries = list(pairs.values()), [clean_entries[index] for index in pairs]
    class_count = shards.manifest.classes if shards and shards.manifest else None
    if label_source:
        # All clean names: a class without an adversarial image still has its index.
        source = DirectorySource(clean_location, clean_names, [])
        classes = read_classes(label_source.classes, source, clean_location)
        class_count = len(classes.indices) or class_count
        paired_entries = _assign_labels(
            paired_entries, names, clean_location, label_source.labels, classes
        )
    entries = [
        entry._replace(shard=filesystem.join(location, name), name=name, unchanged=False)
        for entry, name in zip(paired_entries, names, strict=True)
    ]

    def create_dataset(directory: str, files: list[IndexEntry]) -> DirectoryDataset:
        infos = indexer.map_partitions(inspect_files, [entry.shard for entry in files])
        dataset = DirectoryDataset.from_entries(directory, files, infos)
        return replace(dataset, files_checksum=hash_json([dataset.files_checksum, missing]))

    clean = shards or create_dataset(clean_location, paired_entries)
    return PairedDataset(clean, create_dataset(location, entries), len(missing), class_count)


def _assign_labels(
    entries: list[IndexEntry],
    adversarial_names: list[str],
    clean_location: str,
    labels_location: str | None,
    classes: ClassIndex,
) -> list[IndexEntry]:
    """Label clean `entries` from the labels file, or else from their shards or directories."""
    names = [entry.name for entry in entries]
    image_labels: Sequence[ImageLabel]
    if labels_location:
        try:
            image_labels = labels.read_csv_labels(names, labels_location, classes)
        except InputError as error:  # the file may list the adversarial images' extensions
            try:
                image_labels = labels.read_csv_labels(adversarial_names, labels_location, classes)
            except InputError:
                raise error from None
    elif entries[0].label is not None:
        return entries
    else:
        source = filesystem.make_absolute(clean_location)
        image_labels = labels.read_directory_labels(names, source, classes)
        if image_labels[0].true is None:
            raise InputError(f"{clean_location} has no labels. Pass a labels file as --labels.")
    labelled = []
    for entry, label in zip(entries, image_labels, strict=True):
        if entry.label not in (None, label.true):
            raise InputError(
                f"{entry.name} has the label {label.true} in {labels_location}, but "
                f"{entry.label} in {clean_location}."
            )
        labelled.append(entry._replace(label=label.true, target=label.target))
    return labelled
