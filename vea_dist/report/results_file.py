"""A results file, with the predictions CSV and the gallery beside it."""

from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError
from vea_dist.evaluation.metrics import PairedPredictions
from vea_dist.report.gallery import render_gallery
from vea_dist.report.predictions_csv import CSV_HEADER, write_predictions_csv
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import check_settings_match
from vea_dist.storage.fingerprint_schemas import EvaluationFingerprint
from vea_dist.storage.schemas import GALLERY_SUFFIX, PREDICTIONS_SUFFIX, EvaluationResults


def read_stored_results(out: str, requested: EvaluationFingerprint) -> EvaluationResults | None:
    """Return the results at `out`, if there are any.

    Raises:
        InputError: If writing results for `requested` would lose a result or a user's file.
    """
    stored = EvaluationResults.read_if_exists(out)
    if stored is None:
        _check_sidecar_files(out)
        return None
    settings = stored.settings
    if settings and set(settings.targets) <= set(requested.targets):  # targets may be added
        models = {name: requested.models.get(name) for name in settings.models}
        requested = requested.model_copy(update={"targets": settings.targets, "models": models})
    try:
        check_settings_match(
            settings, requested, out, ["seed"] * bool(settings and settings.seed is None)
        )
    except InputError as error:
        raise InputError(f"{error} Or delete {out} to score the stored attack again.") from error
    return stored


def write_results(
    out: str,
    results: EvaluationResults,
    predictions: PairedPredictions,
    clean: ShardDataset,
    adversarial: ShardDataset,
) -> None:
    assert results.settings is not None
    gallery = render_gallery(clean, adversarial)
    read_stored_results(out, results.settings)  # another job may have finished in the meantime
    write_predictions_csv(filesystem.get_sidecar_path(out, PREDICTIONS_SUFFIX), predictions)
    filesystem.write_atomic(filesystem.get_sidecar_path(out, GALLERY_SUFFIX), gallery)
    results.write(out)  # last, since it marks the evaluation as finished


def _check_sidecar_files(out: str) -> None:
    """Raise `InputError` for a user's file. The CSV is written first, so its header decides."""
    table, gallery = (
        filesystem.get_sidecar_path(out, suffix) for suffix in (PREDICTIONS_SUFFIX, GALLERY_SUFFIX)
    )
    existing = [path for path in (gallery, table) if filesystem.exists(path)]
    header = ",".join(CSV_HEADER).encode()
    if existing and not (table in existing and filesystem.read(table).startswith(header)):
        raise InputError(f"Writing {out} would replace {existing[-1]}. Use a different --out.")
