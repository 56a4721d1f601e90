"""An audit as one self-contained HTML page, and its accuracy table in three text formats."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import numpy as np
from PIL import Image

from vea_dist.data.images import Pixels, encode_png
from vea_dist.errors import redact
from vea_dist.image_size import format_size
from vea_dist.report import audit_text
from vea_dist.report.audit_chart import build_accuracy_chart
from vea_dist.report.audit_classes import build_class_table
from vea_dist.report.gallery import amplify_differences
from vea_dist.report.output_files import PAGE_NAME
from vea_dist.report.table_formats import format_csv, format_latex, format_markdown
from vea_dist.storage.audit_schemas import AuditResults

TABLE_NAME = "accuracy"
# Each example adds about 0.4 MB: a lossy format would alter the perturbation.
MAX_EXAMPLES_PER_TARGET, MAX_EXAMPLE_COUNT = 4, 6  # but every target gets at least one
TILE_SIZE, MAX_TILE_SIZE = 224, 320  # the longer side, in pixels


@dataclass(frozen=True)
class AuditExample:
    """An image that `target` misclassifies under `attack`: noise, transfer or white_box."""

    target: str
    image_name: str
    attack: str
    epsilon: float
    label_name: str
    prediction_name: str
    clean: Pixels
    adversarial: Pixels


def render_audit_report(
    results: AuditResults, examples: Sequence[AuditExample]
) -> dict[str, bytes]:
    """Render the page, and the accuracy table as CSV, Markdown and LaTeX.

    Args:
        results: The audit. Every target has at least one epsilon.
        examples: Candidates for the gallery, which shows the first few of each target.

    Returns:
        The content of each file, by name.
    """
    rows = [["target", "images", *audit_text.ACCURACY_HEADER]] + [
        [redact(name), str(target.n), *row]
        for name, target in results.targets.items()
        for row in audit_text.list_accuracy_rows(results.norm, target)
    ]
    texts = {
        PAGE_NAME: _render_page(results, examples),
        f"{TABLE_NAME}.md": format_markdown(rows) + "\n",
        f"{TABLE_NAME}.tex": format_latex(rows) + "\n",
    }
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return files | {f"{TABLE_NAME}.csv": format_csv(rows)}


def _render_page(results: AuditResults, examples: Sequence[AuditExample]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup, a subclass of str, is a macro's output, whose values are already redacted.
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    return environment.get_template("audit.jinja").render(
        results=results,
        text=audit_text,
        table_name=TABLE_NAME,
        galleries=_select_examples(results, examples),
        build_accuracy_chart=build_accuracy_chart,
        build_class_table=build_class_table,
        amplify_difference=_amplify_difference,
        encode_tile=_encode_tile,
        format_size=format_size,
    )


def _select_examples(
    results: AuditResults, examples: Sequence[AuditExample]
) -> dict[str, list[AuditExample]]:
    """Return the first examples of each target that has any."""
    limit = min(MAX_EXAMPLES_PER_TARGET, max(1, MAX_EXAMPLE_COUNT // len(results.targets)))
    return {
        name: matches[:limit]
        for name in results.targets
        if (matches := [example for example in examples if example.target == name])
    }


def _amplify_difference(example: AuditExample) -> tuple[Pixels, int]:
    """Return the perturbation around mid-grey, and the gain by which it was multiplied."""
    (difference,), gain = amplify_differences([(example.clean, example.adversarial)])
    return difference, gain


def _encode_tile(pixels: Pixels) -> str:
    """Return a base64 PNG. Resizing does not smooth, which would hide the perturbation."""
    image = Image.fromarray(pixels)
    side = max(image.size)
    scale = TILE_SIZE / side if side > MAX_TILE_SIZE else max(1, TILE_SIZE // side)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    tile = np.asarray(image.resize(size, Image.Resampling.NEAREST))
    png = encode_png(tile, zlib.Z_DEFAULT_STRATEGY)  # matches the repeats in enlarged tiles
    return base64.b64encode(png).decode()
