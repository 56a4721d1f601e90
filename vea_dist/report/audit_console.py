"""An audit's summary for the terminal."""

import re

from vea_dist.errors import redact
from vea_dist.report import audit_text
from vea_dist.report.table_formats import format_plain
from vea_dist.storage.audit_schemas import AuditResults


def format_audit(results: AuditResults) -> str:
    """Format each target's headline, table and warnings, then the qualifiers and the gate."""
    blocks = []
    for name, target in results.targets.items():
        rows = audit_text.list_accuracy_rows(results.norm, target)
        blocks += [
            _join_lines(
                f"{redact(name)}: {audit_text.format_headline(results.norm, target)}.",
                audit_text.format_worst_case(results.norm, target),
                audit_text.format_transfer_result(results.norm, target),
            ),
            format_plain([audit_text.ACCURACY_HEADER, *rows]),
            _join_lines(*(f"Warning: {warning}" for warning in target.warnings)),
        ]
    blocks.append(_join_lines(*audit_text.list_qualifier_sentences(results)))
    if results.gate:
        blocks.append(_join_lines(f"Gate: {results.gate.outcome}. {results.gate.reason}"))
    return "\n\n".join(filter(None, blocks))


def _join_lines(*lines: str) -> str:
    """Join `lines` without URL credentials, or control characters that a terminal would run."""
    return "\n".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", redact(line)) for line in lines)
