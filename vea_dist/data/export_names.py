"""The file names under which `vea export` writes the images of shards."""

from collections import Counter

from vea_dist.data.image_directory import create_keys, remove_suffix
from vea_dist.data.shard_index import IndexEntry


def create_file_names(entries: list[IndexEntry]) -> dict[str, str]:
    """Return a unique path for each key. Stored names are untrusted, so they are sanitised."""
    stems = []
    for entry in entries:
        parts = remove_suffix(entry.name).replace("\\", "/").replace("\0", "").split("/")
        stems.append(
            "/".join(part.lstrip(".").replace("::", "_") for part in parts if part.strip("."))
        )
    stem_counts = Counter(stem.casefold() for stem in stems)
    unique_keys = create_keys([f"{entry.key}.png" for entry in entries])
    return {
        entry.key: f"{stem}.png"
        if stem and stem_counts[stem.casefold()] == 1
        else f"{stem}-{unique_key}.png".lstrip("-")
        for entry, stem, unique_key in zip(entries, stems, unique_keys, strict=True)
    }
