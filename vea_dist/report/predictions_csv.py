"""The per-image predictions of an evaluation, as CSV."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

from vea_dist.evaluation.metrics import PairedPredictions
from vea_dist.report.table_formats import format_csv
from vea_dist.storage.atomic_write import write_file
from vea_dist.storage.clients import call_with_retry

CSV_HEADER = ("target", "key", "name", "label", "target_class", "clean", "adversarial", "success")
CHUNK_ROW_COUNT = 10_000


def write_predictions_csv(location: str, predictions: PairedPredictions) -> None:
    """Write one row for each target model and image, atomically and in chunks.

    Args:
        location: The file's path or URL.
        predictions: The target models' predictions.
    """

    def iter_chunks() -> Iterator[bytes]:
        return map(format_csv, batched(_iter_rows(predictions), CHUNK_ROW_COUNT, strict=False))

    call_with_retry(location, partial(write_file, content=iter_chunks, replace=True))


def _iter_rows(predictions: PairedPredictions) -> Iterator[Sequence[object]]:
    """`success` is empty for an image that is excluded from the rates."""
    yield CSV_HEADER
    for target, clean in predictions.clean.items():
        successes = predictions.compute_successes(target).astype(int).tolist()  # None if masked
        columns = clean, predictions.adversarial[target], successes
        for entry, *outcome in zip(predictions.entries, *columns, strict=True):
            target_class = None if predictions.target_classes is None else entry.target
            yield target, entry.key, entry.name, entry.label, target_class, *outcome
