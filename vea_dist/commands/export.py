"""`vea export`: convert shards to PNG files with the images' original names."""

import logging

from vea_dist.concurrency import map_in_threads
from vea_dist.data import images
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.export_names import create_file_names
from vea_dist.data.shard_index import IndexEntry
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError
from vea_dist.options.commands import ExportOptions
from vea_dist.progress import ProgressReporter
from vea_dist.report.table_formats import format_csv
from vea_dist.storage import filesystem, fingerprint
from vea_dist.storage.fingerprint_schemas import ExportFingerprint
from vea_dist.storage.ownership import make_overwrite_error

logger = logging.getLogger(__name__)

FINGERPRINT_DIRECTORY = ".vea"  # hidden, so that a directory listing shows only the images
_RESAMPLED_SIZE = (224, 224)  # at which version 0.1.0 exported shards without a manifest


def export(options: ExportOptions) -> str:
    """Write the images in `options.data` as PNG files, with a labels.csv if they have labels.

    Args:
        options: The command's options.

    Returns:
        The output directory.
    """
    dataset = ShardDataset.open(options.data)
    checksum, names = dataset.compute_checksum(), create_file_names(dataset.entries)
    fingerprint_directory = filesystem.join(options.out, FINGERPRINT_DIRECTORY)
    # The clean images have the same names, and must never be overwritten.
    if (
        filesystem.is_directory(options.out)
        and not filesystem.exists(fingerprint_directory)
        and filesystem.walk(options.out)
    ):
        raise InputError(f"{options.out} is not empty. Use a different --out.")
    is_other_size = not dataset.manifest and any(
        images.read_image_size(sample.image, sample.name) != _RESAMPLED_SIZE
        for sample in dataset.iter_samples(dataset.entries)
    )
    requested = ExportFingerprint(data=checksum, keeps_other_sizes=is_other_size)
    fingerprint.create_or_verify_fingerprint(fingerprint_directory, requested, options.out)
    labels_location = filesystem.join(options.out, "labels.csv")
    labels_csv = _format_labels(dataset.entries, names) if dataset.is_labelled else None
    if labels_csv and filesystem.read_if_file(labels_location) not in (None, labels_csv):
        raise make_overwrite_error([labels_location], "export")
    present = set(filesystem.walk(options.out))
    missing = [entry for entry in dataset.entries if names[entry.key] not in present]

    def write_png(sample: EncodedSample) -> None:
        png = sample.image
        if not dataset.manifest:
            png = images.encode_png(images.decode_image(sample.image, sample.name))
        filesystem.write_atomic(filesystem.join(options.out, names[sample.key]), png)

    with ProgressReporter("export", len(missing)) as progress:
        for _ in map_in_threads(write_png, dataset.iter_samples(missing)):
            progress.advance(1)
    if labels_csv:
        filesystem.write_atomic(labels_location, labels_csv)
    logger.info("%s holds %d images.", options.out, len(names))
    return options.out


def _format_labels(entries: list[IndexEntry], names: dict[str, str]) -> bytes:
    # "./" keeps a name such as "=1.png" from being a formula, and still names the file.
    paths = {key: name if name[0].isalnum() else f"./{name}" for key, name in names.items()}
    rows = [(paths[entry.key], entry.label, entry.target) for entry in entries]
    return format_csv([("filename", "label", "targeted_label"), *rows])
