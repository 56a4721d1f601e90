"""A builder of parquet files in the layout of Hugging Face datasets."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_parquet(
    path,
    contents,
    paths=None,
    *,
    image_column="image",
    class_names=None,
    row_group_size=3,
    **labels,
):
    """Write encoded images. `labels` holds the other columns, and `class_names` their names."""
    rows = zip(contents, paths or [None] * len(contents), strict=True)
    images = pa.array([{"bytes": content, "path": name} for content, name in rows], IMAGE_TYPE)
    features = {
        column: {"names": names, "_type": "ClassLabel"}
        for column, names in (class_names or {}).items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({image_column: images, **labels}, metadata=metadata)
    pq.write_table(table, path, row_group_size=row_group_size)
    return path
