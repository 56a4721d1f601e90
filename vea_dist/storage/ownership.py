"""Output files that are replaced or removed only if their content matches a recorded checksum."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem
from vea_dist.storage.json_document import VersionedDocument, hash_json

Files = Mapping[str, bytes]  # content by file name


class FileRecord(VersionedDocument):
    KIND = "a record of written files"
    files: list[tuple[str, str]]  # file name and SHA-256 digest


@dataclass(frozen=True)
class OwnedFiles:
    """The files that a command writes in a directory.

    A record is written before its files and is never changed, so concurrent or interrupted jobs
    leave no file unrecorded.

    Args:
        directory: The output directory.
        command: The command's name.
        names: The file names that the command may write.
        find_unrecorded: Given the existing files among `names`, returns those that version 0.1.0
            wrote. It is called only for a directory without records.
    """

    directory: str
    command: str
    names: Collection[str]
    find_unrecorded: Callable[[Files], Iterable[str]]

    def check(self) -> None:
        """Raise `InputError` if a file in `names` exists and the command did not write it."""
        self._find_owned(self.names)

    def record_existing_files(self) -> None:
        """As `check`, and record the files that `find_unrecorded` names."""
        self._write_record(self._find_owned(self.names))

    def replace(self, files: Files) -> None:
        """Write `files` and remove the command's other files. A name conflict writes nothing."""
        owned = self._find_owned(files)
        self._write_record(owned, files)
        for name, content in files.items():
            filesystem.write_atomic(filesystem.join(self.directory, name), content)
        for name in owned.keys() - files.keys():
            filesystem.remove(filesystem.join(self.directory, name))

    def _write_record(self, *versions: Files) -> None:
        pairs = {
            (name, _hash_content(content)) for files in versions for name, content in files.items()
        }
        if unrecorded := sorted(pairs - self._read_records()):
            name = f".vea-{self.command}-{hash_json(unrecorded)[:16]}.json"
            FileRecord(files=unrecorded).write(filesystem.join(self.directory, name))

    def _read_records(self) -> set[tuple[str, str]]:
        """Return every recorded pair of file name and checksum."""
        records = (
            FileRecord.read(filesystem.join(self.directory, name))
            for name in filesystem.list_file_sizes(self.directory)
            if re.fullmatch(rf"\.vea-{self.command}-[0-9a-f]{{16}}\.json", name)
        )
        return {pair for record in records for pair in record.files}

    def _find_owned(self, required: Collection[str]) -> Files:
        """Return the command's files. Raise `InputError` if another has a name in `required`."""
        if filesystem.is_file(self.directory):
            raise InputError(f"{self.directory} is a file, but a directory is required.")
        recorded_names = {name for name, _ in self._read_records()}
        names = {
            *required,
            *self.names,
            *recorded_names & filesystem.list_file_sizes(self.directory).keys(),
        }
        contents = {
            name: filesystem.read_if_file(filesystem.join(self.directory, name)) for name in names
        }
        existing = {name: content for name, content in contents.items() if content is not None}
        # Read after the files, to include the record of a job that wrote them meanwhile.
        if recorded := self._read_records():
            owned = {name for name in existing if (name, _hash_content(existing[name])) in recorded}
        else:
            owned = set(self.find_unrecorded(existing))
        locations = {
            name: filesystem.join(self.directory, name) for name in sorted({*required} - owned)
        }
        if conflicts := [
            location
            for name, location in locations.items()
            if name in existing or filesystem.is_directory(location)
        ]:
            raise make_overwrite_error(conflicts, self.command)
        return {name: existing[name] for name in owned}


def make_overwrite_error(locations: list[str], command: str) -> InputError:
    """Create the error for files at `locations` that `command` must not overwrite."""
    return InputError(
        f"Cannot overwrite {format_truncated_list(locations)}: not written by `vea {command}`, or "
        "modified since. Move it, or use a different --out."
    )


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
