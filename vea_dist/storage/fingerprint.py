"""Create, read and compare the settings fingerprint of an output.

The fingerprint is written with the output's first result, so a run that fails earlier does not
block a run with corrected settings.
"""

from collections.abc import Collection

from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import Fingerprint
from vea_dist.storage.json_document import validate_schema
from vea_dist.storage.schemas import MANIFEST_FILE, Manifest, RunFingerprint

FINGERPRINT_FILE = "settings.json"
PROGRESS_DIRECTORY = "progress"  # in a shard directory: the fingerprint and completion records


def read_fingerprint(directory: str) -> RunFingerprint | None:
    """Return the fingerprint stored directly in `directory`, or None if there is none."""
    return RunFingerprint.read_if_exists(filesystem.join(directory, FINGERPRINT_FILE))


def read_directory_fingerprint(directory: str) -> RunFingerprint | None:
    """Return the fingerprint of the shard directory `directory`, finished or not, or None."""
    if manifest := Manifest.read_if_exists(filesystem.join(directory, MANIFEST_FILE)):
        settings, shard_size = manifest.settings.model_dump(), manifest.shard_size
        return RunFingerprint(format=manifest.format, settings=settings, shard_size=shard_size)
    return read_fingerprint(filesystem.join(directory, PROGRESS_DIRECTORY))


def verify_fingerprint(
    directory: str, requested: Fingerprint, out: str, ignored: Collection[str] = ()
) -> RunFingerprint | None:
    """Compare a stored fingerprint with the requested one, writing nothing.

    Args:
        directory: The directory that holds the fingerprint file.
        requested: The current run's settings.
        out: The output's location, for the error message.
        ignored: The fields that may differ.

    Returns:
        The stored fingerprint, or None if there is none.
    """
    if stored := read_fingerprint(directory):
        check_settings_match(stored.settings, requested, out, ignored)
    return stored


def create_or_verify_fingerprint(
    directory: str,
    requested: Fingerprint,
    out: str,
    ignored: Collection[str] = (),
    shard_size: int = 1,
) -> RunFingerprint:
    """Store the requested fingerprint, or compare it with the one that was stored first.

    Args:
        directory: The directory that holds the fingerprint file.
        requested: The current run's settings.
        out: The output's location, for the error message.
        ignored: The fields that may differ.
        shard_size: The number of images per shard, stored with a new fingerprint.

    Returns:
        The stored fingerprint.
    """
    record = RunFingerprint(settings=requested.model_dump(mode="json"), shard_size=shard_size)
    location = filesystem.join(directory, FINGERPRINT_FILE)
    while not (stored := verify_fingerprint(directory, requested, out, ignored)):
        if filesystem.create_exclusive(location, record.to_json_bytes()):
            return record
    return stored


def check_settings_match(
    stored: object, requested: Fingerprint, out: str, ignored: Collection[str] = ()
) -> None:
    """Raise `InputError` unless `stored`, with its defaults filled in, equals `requested`.

    Args:
        stored: A fingerprint, or its parsed JSON.
        requested: The current run's settings.
        out: The output's location, for the error message.
        ignored: The fields that may differ.
    """
    values = stored.model_dump() if isinstance(stored, Fingerprint) else stored
    try:
        comparable = validate_schema(type(requested), values, out, "")
    except InputError as error:
        raise InputError(
            f"{out} was written by another command, with other settings. Use a different --out."
        ) from error
    if differences := requested.list_differences(comparable, ignored):
        raise InputError(
            f"{out} was created with other settings: {format_truncated_list(differences)}. Use a "
            "different --out."
        )
