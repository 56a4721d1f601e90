"""Calls to each store's fsspec client, with retries and uniform errors."""

import logging
from collections.abc import Callable

import fsspec
import tenacity
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from vea_dist.errors import InputError, redact

RETRY_TIMEOUT_SECONDS = 30

_PERMANENT_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    ValueError,
)

# gcsfs logs a traceback for each error that it raises, which Python prints if there is no handler.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class StorageError(OSError):
    """A file system or server failed. The file's content may be valid."""


class NotFoundError(InputError):
    """A file, directory or bucket does not exist."""


class AccessDeniedError(InputError):
    """The credentials are invalid, or lack a permission."""


def resolve_location(location: str) -> tuple[AbstractFileSystem, str]:
    """Return the file system of a path or URL, and the path within it."""
    if (
        location.startswith(("s3", "gs://", "gcs://"))
        and "@" in location
        and "@" not in redact(location)
    ):
        # The client would parse the credentials as the bucket name, and print them.
        raise InputError(f"Set credentials in the environment, not in the URL {redact(location)}.")
    try:
        # Listings are never cached: other jobs write to the same directories.
        return fsspec.core.url_to_fs(location, use_listings_cache=False)
    except ImportError as error:
        raise InputError(
            f"{location} needs the s3, gcs or azure extra, or a driver: {error}"
        ) from error
    except ValueError as error:
        raise InputError(f"Cannot open {location}: {error}") from error


def has_protocol(system: AbstractFileSystem, protocol: str) -> bool:
    """Return whether `system` serves URLs with the scheme `protocol`."""
    return protocol in ([system.protocol] if isinstance(system.protocol, str) else system.protocol)


def call_with_retry[Result](
    location: str, operation: Callable[[AbstractFileSystem, str], Result]
) -> Result:
    """Run `operation` on the file system and path, retrying transient remote errors."""
    system, path = resolve_location(location)

    def call_remote() -> Result:
        try:
            return operation(system, path)
        except Exception as error:
            if (translated := _translate_error(system, error)) is error:
                raise
            raise translated from error

    try:
        if isinstance(system, LocalFileSystem):
            return operation(system, path)
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient_error),
            wait=tenacity.wait_random_exponential(0.5, max=8),
            stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
            reraise=True,
        )(call_remote)
    except (FileExistsError, InputError):
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        has_buckets = system.async_impl and not has_protocol(system, "http")
        hint = " Check the bucket name." if has_buckets else ""
        raise NotFoundError(f"{location} does not exist.{hint}") from error
    except PermissionError as error:
        raise AccessDeniedError(f"Access to {location} was denied: {error}") from error
    except IsADirectoryError as error:
        raise InputError(f"{location} is a directory, but a file is required.") from error
    except Exception as error:  # each store's client has its own exception types
        raise StorageError(f"{location}: {error}") from error


def _translate_error(system: AbstractFileSystem, error: BaseException) -> BaseException:
    """Return the built-in exception that a client's `error` stands for, or `error` itself."""
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP client raises it for any failure of a HEAD or GET request.
        cause = error.__cause__ if has_protocol(system, "http") else None
        if cause is None or _get_http_status(cause) in (404, 410):
            return error
        exception_type = PermissionError if _is_denial(cause) else ConnectionError
        return exception_type(str(cause) or type(cause).__name__)
    return PermissionError(str(error)) if _is_denial(error) else error


def _is_denial(error: BaseException) -> bool:
    is_gcs_403 = type(error) is OSError and str(error).startswith("Forbidden")
    return is_gcs_403 or _get_http_status(error) in (401, 403)


def _get_http_status(error: BaseException | None) -> int | None:
    """Return the status of the response that caused `error`, or None."""
    if error is None:
        return None
    status = (
        getattr(error, "status", None)  # aiohttp
        or getattr(error, "code", None)  # gcsfs
        or getattr(getattr(error, "response", None), "status_code", None)  # Azure and the Hub
    )
    return status if isinstance(status, int) else _get_http_status(error.__cause__)


def _is_transient_error(error: BaseException) -> bool:
    no_credentials = "Credentials" in type(error).__name__
    return (
        isinstance(error, Exception)
        and not isinstance(error, _PERMANENT_ERRORS)
        and not no_credentials
    )
