"""A directory of image files as an `ImageSource`."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial

from vea_dist.data import images
from vea_dist.data.class_index import ClassIndex
from vea_dist.data.image_directory import get_suffix
from vea_dist.data.image_source import SourceImage, SourceLabels
from vea_dist.data.labels import read_directory_labels
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem

logger = logging.getLogger(__name__)


class DirectorySource:
    """Image files, labelled by the names of their directories.

    Args:
        location: The directory's path or URL.
        names: The images' relative paths.
        other_names: The relative paths of the other files.
    """

    def __init__(self, location: str, names: list[str], other_names: list[str]) -> None:
        self.location, self.names = location, names
        self._csv_names = [name for name in other_names if get_suffix(name) == "csv"]
        if ignored := [name for name in other_names if get_suffix(name) not in ("csv", "txt")]:
            logger.warning(
                "Ignored files with no image extension: %s.", format_truncated_list(ignored)
            )

    def iter_images(self, names: Iterable[str]) -> Iterator[SourceImage]:
        """Yield the files with `names`, without reading them."""
        for name in names:
            location = filesystem.join(self.location, name)
            yield SourceImage(name, location, partial(filesystem.read, location, images.MAX_BYTES))

    def read_labels(self, classes: ClassIndex, skip_unlisted: bool) -> SourceLabels:
        """Label each image by its directory. No image is skipped."""
        labels = read_directory_labels(self.names, filesystem.make_absolute(self.location), classes)
        if labels[0].true is None and self._csv_names:
            raise InputError(
                f"{self.location} contains {format_truncated_list(self._csv_names)}. Pass the "
                "labels file as --labels, or pass --labels none to let the surrogates label the "
                "images."
            )
        return SourceLabels(labels, classes.names)

    def list_class_directories(self) -> list[str]:
        """Return the names of the top-level directories that contain images."""
        return sorted({name.partition("/")[0] for name in self.names if "/" in name})
