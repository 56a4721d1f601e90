"""`vea prepare`: convert a directory of images, or parquet files, to shards."""

import logging
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import chain, islice

from vea_dist.concurrency import map_in_threads
from vea_dist.data import images
from vea_dist.data.image_directory import create_keys
from vea_dist.data.image_source import (
    ImageDecoder,
    ImageSource,
    SourceImage,
    SourceLabels,
    iter_image_sizes,
    read_classes,
)
from vea_dist.data.images import ResizeCrop
from vea_dist.data.labels import ImageLabel, read_csv_labels
from vea_dist.data.sampling import sample_keys
from vea_dist.data.shard_directory import ShardDirectory
from vea_dist.data.source_discovery import open_source
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError
from vea_dist.image_size import Size, format_size, get_height_width, normalize_size
from vea_dist.options.commands import PrepareOptions
from vea_dist.progress import ProgressReporter
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import read_directory_fingerprint
from vea_dist.storage.fingerprint_schemas import PrepareFingerprint
from vea_dist.storage.json_document import hash_json
from vea_dist.storage.schemas import MANIFEST_FILE, Manifest, get_versions

logger = logging.getLogger(__name__)


def prepare(
    options: PrepareOptions, get_default_size: Callable[[], Size | None] = lambda: None
) -> Manifest:
    """Resize and label the images in `options.source`, and write them as shards.

    Args:
        options: The command's options.
        get_default_size: Returns the models' input size, or None if it is unknown.

    Returns:
        The manifest of `options.out`.
    """
    source = open_source(options.source)
    image_labels, class_names = _read_labels(source, options)
    labels_by_name = {
        name: label
        for name, label in zip(source.names, image_labels, strict=True)
        if label is not None
    }
    names = list(labels_by_name)
    keys_by_name = dict(zip(source.names, create_keys(source.names), strict=True))

    def sample_names(candidates: list[str]) -> list[str]:
        candidate_keys = [keys_by_name[name] for name in candidates]
        keys = sample_keys(candidate_keys, options.limit, options.sample_seed)
        return [name for name in candidates if keys_by_name[name] in keys]

    stored = read_directory_fingerprint(options.out)
    size = options.image_size or (
        normalize_size(stored.settings.get("size", 0)) if stored else None
    )
    sizes = iter_image_sizes(source.iter_images(names))  # so that `limit` cannot change the size
    resize_crop = ResizeCrop(
        size or images.choose_size(sizes, options.crop, get_default_size), options.crop
    )
    selected, skipped = sample_names(names), list[str]()
    if not (options.size or stored):
        _warn_if_enlarged(source.iter_images(selected[:20]), resize_crop.size)
    decoder = ImageDecoder(selected, resize_crop)
    finished = Manifest.read_if_exists(filesystem.join(options.out, MANIFEST_FILE))
    checksums = None
    if finished and (options.skip_corrupt or not finished.skipped):
        # The checksums alone show whether it is up to date. A skipped image may be repaired.
        corrupt = _find_corrupt_images(source, names, finished.skipped, decoder)
        selected = sample_names([name for name in names if name not in corrupt])
        hashes = map_in_threads(SourceImage.compute_checksum, source.iter_images(selected))
        checksums = dict(zip(selected, hashes, strict=True))
        skipped = [name for name in names if name in corrupt]
        if options.skip_corrupt and hash_json(checksums) != finished.settings.images:
            checksums = None  # the difference may be a new corrupt image
    if checksums is None and options.skip_corrupt:  # the sample is drawn from the readable images
        checksums, skipped = _validate_images(source, names, decoder, options)
        selected = sample_names(list(checksums))
    elif checksums is None:
        checksums, _ = _validate_images(source, selected, decoder, options)

    settings = PrepareFingerprint(
        **asdict(resize_crop),
        limit=options.limit,
        images=hash_json({name: checksums[name] for name in selected}),
        labels=hash_json([labels_by_name[name] for name in selected]),
        shard_size=options.shard_size,
    )
    # Two limits that both cover the whole source select the same images.
    ignored = ["limit"] if stored and stored.settings.get("images") == settings.images else []
    output = ShardDirectory(options.out, settings, len(selected), options.shard_size, ignored)

    def encode_sample(image: SourceImage) -> EncodedSample:
        label = labels_by_name[image.name]
        meta = {"name": image.name} | ({} if label.target is None else {"target": label.target})
        # An attack's fingerprint hashes these bytes, so the encoding must not change.
        png = images.encode_png(decoder.read_pixels(image), zlib.Z_FILTERED)
        return EncodedSample(keys_by_name[image.name], png, label.true, meta)

    output.remove_damaged_shards()
    indices = output.list_pending_shards()
    pending = {index: selected[output.get_sample_range(index)] for index in indices}
    samples = map_in_threads(
        encode_sample, source.iter_images(chain.from_iterable(pending.values()))
    )
    with ProgressReporter("prepare", sum(map(len, pending.values()))) as progress:
        for shard_index, shard_names in pending.items():
            output.write_shard(shard_index, list(islice(samples, len(shard_names))))
            progress.advance(len(shard_names))
    if not filesystem.exists(output.manifest_path):
        manifest = Manifest(
            count=len(selected),
            labels="none" if labels_by_name[selected[0]].true is None else "given",
            classes=len(class_names) or None,
            class_names=class_names or None,
            settings=settings,
            skipped=skipped,
            versions=get_versions(),
            shard_size=output.shard_size,
            shards=[record.shard for record in output.read_completion_records()],
        )
        output.write_manifest(manifest)
    logger.info(
        f"{options.out} holds {len(selected)} images of "
        f"{format_size(resize_crop.size)} in {len(output.shard_indices)} shard(s)."
    )
    return Manifest.read(output.manifest_path)


def _warn_if_enlarged(source_images: Iterable[SourceImage], size: Size) -> None:
    sizes = iter_image_sizes(source_images)
    if all(max(image_size) < max(get_height_width(size)) for image_size in sizes):
        logger.warning(
            "The images are enlarged to %s, which weakens the attack on a model with a "
            "smaller input. Set size to the target's input size, with a new out.",
            format_size(size),
        )


def _read_labels(source: ImageSource, options: PrepareOptions) -> SourceLabels:
    classes = read_classes(options.classes, source, options.source)
    if options.labels and options.labels.lower() != "none":
        labels = read_csv_labels(source.names, options.labels, classes, options.skip_unlisted)
        return SourceLabels(labels, classes.names)
    if options.labels:
        return SourceLabels([ImageLabel()] * len(source.names), classes.names)
    source_labels = source.read_labels(classes, options.skip_unlisted)
    if source_labels.labels[0] == ImageLabel():
        logger.warning("No labels: the surrogates' predictions will be used (model-labelled).")
    return source_labels


def _find_corrupt_images(
    source: ImageSource, names: list[str], suspects: list[str], decoder: ImageDecoder
) -> set[str]:
    """Return the unreadable images among `suspects`."""
    candidates = source.iter_images(filter(set(suspects).__contains__, names))
    return {
        image.name for image in candidates if not isinstance(decoder.validate_and_hash(image), str)
    }


def _validate_images(
    source: ImageSource, names: list[str], decoder: ImageDecoder, options: PrepareOptions
) -> tuple[dict[str, str], list[str]]:
    """Return each readable image's checksum, and the names of the skipped images."""
    checksums, skipped = {}, []
    with ProgressReporter("check", len(names)) as progress:
        outcomes = map_in_threads(decoder.validate_and_hash, source.iter_images(names))
        for name, outcome in zip(names, outcomes, strict=True):
            if isinstance(outcome, str):
                checksums[name] = outcome
            elif options.skip_corrupt:
                logger.warning("Skipped: %s", outcome)
                skipped.append(name)
            else:
                raise InputError(f"{outcome} Remove it, or pass --skip-corrupt.")
            progress.advance(1)
        if not checksums:
            raise InputError(f"No image in {options.source} is readable.")
    return checksums, skipped
