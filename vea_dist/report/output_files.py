"""The files that a report may replace, including those of a report by version 0.1.0."""

from vea_dist.errors import InputError
from vea_dist.storage import filesystem
from vea_dist.storage.ownership import Files, OwnedFiles

PAGE_NAME = "index.html"
AUDIT_TITLE = b"<title>Robustness audit</title>"
# Bytes in each file of a report by version 0.1.0, which kept no record of its files.
_SIGNATURES = {
    PAGE_NAME: b"<title>Transfer attack report</title>\n<style>\n  body { font: 15px/1.5 system-ui",
    **{
        f"{table}.{suffix}": column
        for table, column in {
            "success-vit": b"black-box mean",
            "success-cnn": b"black-box mean",
            "details": b"success on correct",
            "cost": b"backward passes",
        }.items()
        for suffix in ("csv", "md", "tex")
    },
    **{
        f"{figure}.png": b"pHYs\x00\x00\x12\x74"  # the PNG chunk that declares 120 dpi
        for figure in ("transfer", "compute", "losses", "sweeps", "search")
    },
}


def get_report_files(directory: str) -> OwnedFiles:
    """Return the files in `directory` that a report may replace."""
    return OwnedFiles(directory, "report", _SIGNATURES.keys(), _find_unrecorded_report)


def check_report_directory(directory: str, is_audit: bool = False) -> None:
    """Raise `InputError` if a report would overwrite a user's file, or the other kind of report."""
    get_report_files(directory).check()
    check_report_kind(directory, is_audit)


def check_report_kind(directory: str, is_audit: bool = False) -> None:
    """Raise `InputError` if an audit's report would replace an experiment's, or the reverse."""
    page = filesystem.read_if_file(filesystem.join(directory, PAGE_NAME))
    if page and (AUDIT_TITLE in page) != is_audit:
        command = "run" if is_audit else "audit"
        raise InputError(
            f"{directory} holds the report of `vea {command}`, which would be replaced. "
            f"Use a different --out."
        )


def _find_unrecorded_report(files: Files) -> list[str]:
    names = [name for name, signature in _SIGNATURES.items() if signature in files.get(name, b"")]
    return names if PAGE_NAME in names else []
