"""The audit's page, table files and terminal summary."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from vea_dist.report.audit_chart import BOTTOM, LEFT, TOP, build_accuracy_chart
from vea_dist.report.audit_classes import build_class_table
from vea_dist.report.audit_console import format_audit
from vea_dist.report.audit_report import AuditExample, render_audit_report
from vea_dist.report.audit_text import format_headline, format_percent
from vea_dist.storage.audit_schemas import (
    AuditResults,
    ClassMetrics,
    EpsilonMetrics,
    Gate,
    TargetAudit,
)


def make_target(levels=(2, 4, 8, 16), robust=0.33, has_gradient=True, **fields):
    epsilons = [
        EpsilonMetrics(
            epsilon=level / 255,
            noise_accuracy=0.9,
            transfer_accuracy=0.61,
            white_box_accuracy=robust if has_gradient else None,
            robust_accuracy=robust,
            robust_accuracy_interval=(0.27, 0.4),
        )
        for level in levels
    ]
    defaults = {"n": 200, "clean_accuracy": 0.92, "warnings": []}
    return TargetAudit(epsilons=epsilons, **defaults | fields)


def make_results(target=None, name="net", **fields):
    return AuditResults(targets={name: target or make_target()}, **fields)


def make_class(name, image_count, transfer, robust=0.0):
    return ClassMetrics(
        index=0,
        name=name,
        n=image_count,
        clean_accuracy=1,
        transfer_accuracies=[transfer] * 4,
        robust_accuracies=[robust] * 4,
    )


def make_example(target="net", text="cat", shape=(8, 16)):
    clean = np.random.default_rng(0).integers(8, 248, (*shape, 3), dtype=np.uint8)
    return AuditExample(target, text, "transfer", 8 / 255, text, text, clean, clean - 8)


def render_page(results, examples=()):
    return render_audit_report(results, examples)["index.html"].decode()


def decode_images(page):
    encoded = re.findall(r'base64,([^"]+)', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in encoded]


@pytest.mark.parametrize(
    ("fraction", "decimal_count", "expected"),
    [
        (0.996, 0, "99.6%"),
        (0.004, 0, "0.4%"),
        (0.005, 0, "0.5%"),
        (0.99996, 1, "99.996%"),
        (0.0002, 1, "0.02%"),
        (1 - 1e-16, 0, "100%"),
        (-1e-17, 1, "0.0%"),
        (0.334, 0, "33%"),
    ],
)
def test_percent_never_rounds_to_an_extreme(fraction, decimal_count, expected):
    assert format_percent(fraction, decimal_count) == expected


@pytest.mark.parametrize(
    ("norm", "target", "expected"),
    [
        ("linf", make_target(), "falls from 92% to 33% at 8/255"),
        ("linf", make_target((1, 6, 16)), "falls from 92% to 33% at 6/255"),
        ("linf", make_target(robust=0.918), "falls from 92.0% to 91.8% at 8/255"),
        ("linf", make_target(robust=0.92), "stays at 92% at 8/255"),
        ("l2", make_target((255, 510, 765)), "falls from 92% to 33% at L2 distance 2"),
    ],
)
def test_headline(norm, target, expected):
    assert format_headline(norm, target) == f"accuracy {expected}"


def test_page_opens_with_the_qualifiers_and_the_answer():
    results = make_results(
        make_target(warnings=["Too few images."], classes=[make_class("cat", 200, 0.5)]),
        gate=Gate(min_robust_accuracy=0.5, outcome="fail", reason="It is below 50%."),
        qualifiers=["random weights"],
        labels="model-labelled",
        data_checksum="abc123",
    )
    page = render_page(results, [make_example()])
    expected_order = [
        "Random weights: this is a dry run",
        "Model-labelled: the labels are",
        "Accuracy falls from 92% to 33% at 8/255",
        "needs no access to the model, accuracy falls from 92% to 61%.",
        "Too few images.",
        "Gate: fail.",
        "by at most epsilon: 8/255 is 3% of the range",
        "not a certificate",
        "<svg",
        "Weakest classes",
        "predicted: cat",
        "abc123",
    ]
    assert sorted(expected_order, key=page.index) == expected_order


def test_terminal_summary_ends_with_the_gate():
    gate = Gate(min_robust_accuracy=0.2, outcome="pass", reason="It is above 20%.")
    target = make_target(warnings=["Too few\x1b images."])
    lines = format_audit(make_results(target, gate=gate)).splitlines()
    assert lines[0] == "net: accuracy falls from 92% to 33% at 8/255."
    assert ["8/255", "90.0%", "61.0%", "33.0%", "33.0%", "27.0%", "to", "40.0%"] in map(
        str.split, lines
    )
    assert lines[-3:] == ["Warning: Too few  images.", "", "Gate: pass. It is above 20%."]


def test_one_epsilon_has_a_table_and_no_chart():
    page = render_page(make_results(make_target((4,))))
    assert "<svg" not in page
    assert "<td>4/255</td>" in page


def test_chart_starts_at_the_clean_accuracy_and_omits_a_null_series():
    target = make_target(has_gradient=False, clean_accuracy=0.5)
    series = build_accuracy_chart("linf", target).series
    assert list(series) == ["robust", "noise", "transfer"]
    assert {points[0] for points in series.values()} == {(LEFT, (TOP + BOTTOM) / 2)}
    assert "no gradient for a white-box attack" in render_page(make_results(target))


def test_transfer_accuracy_ranks_classes_whose_worst_cases_are_equal():
    classes = [make_class("cat", 99, 0.6), make_class("dog", 99, 0.2), make_class("owl", 2, 0)]
    table = build_class_table("linf", make_target(classes=classes))
    assert [row[0] for row in table.rows[1:]] == ["dog", "cat"]
    assert "Omitted: 1 class with fewer than 5 images" in table.caption


def test_small_classes_are_listed_by_lost_images():
    classes = [make_class("cat", 1, 0), make_class("dog", 3, 0), make_class("owl", 2, 1, 1)]
    table = build_class_table("linf", make_target(n=6, classes=classes))
    assert table.rows[1:] == [["dog", "3", "3", "0", "0"], ["cat", "1", "1", "0", "0"]]
    assert "6 images in 3 classes, there are too few" in table.caption


def test_tiny_images_are_enlarged_without_smoothing():
    example = make_example()
    clean, adversarial, difference = decode_images(render_page(make_results(), [example]))
    np.testing.assert_array_equal(clean, example.clean.repeat(14, 0).repeat(14, 1))
    np.testing.assert_array_equal(adversarial, clean - 8)
    assert (difference == 128 - 15 * 8).all()


def test_gallery_limits_the_example_count_and_size():
    examples = [make_example(shape=(1, 1000))] * 20
    images = decode_images(render_page(make_results(), examples))
    assert [image.shape for image in images] == [(1, 224, 3)] * 12


def render_with_text_in_every_field(text):
    results = make_results(
        make_target(warnings=[text], classes=[make_class(text, 200, 0.5)], weights=text),
        name=text,
        gate=Gate(min_robust_accuracy=0.5, outcome="fail", reason=text),
        qualifiers=[text],
        **dict.fromkeys(["attacks", "surrogates", "versions"], {text: text}),  # noqa: RUF024
        **dict.fromkeys(["data", "data_checksum", "date", "command"], text),
    )
    files = render_audit_report(results, [make_example(text, text)])
    texts = {name: content.decode() for name, content in files.items()}
    return texts | {"terminal": format_audit(results)}


def test_names_stay_text():
    outputs = render_with_text_in_every_field('=1+1 "><script>$x$')
    assert "<script" not in outputs["index.html"]
    assert "=1+1 &#34;&gt;&lt;script&gt;$x$" in outputs["index.html"]
    assert "\"'=1+1" in outputs["accuracy.csv"]
    assert r"\<script\>\$x\$" in outputs["accuracy.md"]
    assert r"\textless{}script\textgreater{}\$x\$" in outputs["accuracy.tex"]


def test_url_credentials_are_redacted():
    outputs = render_with_text_in_every_field("https://user:secret@example.com/a?token=secret")
    for output in outputs.values():
        assert "secret" not in output
        assert "https://example.com/a" in output


def test_page_has_no_external_reference():
    page = render_page(make_results(), [make_example()])
    assert not re.search(r'://|href=|url\(|@import|<script|<link|src="(?!data:)', page)
