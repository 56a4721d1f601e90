"""JSON documents that record the version of their format."""

import hashlib
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from vea_dist.errors import InputError, redact
from vea_dist.storage import filesystem
from vea_dist.storage.clients import NotFoundError

MAX_BYTES = 256 << 20


class VersionedDocument(BaseModel):
    """The base of every stored JSON format. `KIND` describes it in error messages."""

    KIND: ClassVar[str]
    format: int = 2

    @classmethod
    def read(cls, location: str) -> Self:
        """Read and validate the document at `location`."""
        return cls.validate_document(read_json(location), location)

    @classmethod
    def validate_document(cls, values: Any, location: str) -> Self:
        """Validate the parsed JSON `values` from `location`, rejecting a newer format."""
        latest_format = cls.model_fields["format"].default
        stored_format = values.get("format") if isinstance(values, dict) else None
        if isinstance(stored_format, int) and stored_format > latest_format:
            raise InputError(
                f"{location} has format {stored_format}, which needs a newer vea-dist."
            )
        return validate_schema(cls, values, location, cls.KIND)

    @classmethod
    def is_valid_at(cls, location: str) -> bool:
        """Return whether `location` holds a valid document of this class."""
        try:
            return bool(cls.read(location))
        except InputError:
            return False

    @classmethod
    def read_if_exists(cls, location: str) -> Self | None:
        """Read the document at `location`, or return None if it does not exist."""
        try:
            return cls.read(location)
        except NotFoundError:
            return None

    def to_json_bytes(self) -> bytes:
        """Serialise the document, without the credentials of any URL."""
        return redact(json.dumps(self.model_dump(), indent=1) + "\n").encode()

    def write(self, location: str) -> None:
        """Write the document to `location` atomically."""
        filesystem.write_atomic(location, self.to_json_bytes())


def validate_schema[Schema: BaseModel](
    schema: type[Schema], values: Any, location: str, description: str
) -> Schema:
    """Validate parsed JSON, raising `InputError` for the first invalid field.

    Args:
        schema: The pydantic model class.
        values: The parsed JSON.
        location: The file's path or URL, for the error message.
        description: A noun phrase for the format, for the error message.

    Returns:
        An instance of `schema`.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "top level"
        message = f"{location} is not {description}: {field_path}: {first_error['msg']}."
        raise InputError(message) from error


def read_json(location: str) -> Any:
    """Parse the JSON file at `location`, rejecting duplicate keys."""
    return parse_json(filesystem.read(location, limit=MAX_BYTES), location)


def parse_json(content: bytes, location: str) -> Any:
    """Parse `content`, which was read from `location`, rejecting duplicate keys."""
    try:
        return json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}.") from error


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} is given twice")
        values[key] = value
    return values


def hash_json(value: object) -> str:
    """Return the SHA-256 hex digest of the JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
