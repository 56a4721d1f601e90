"""Methods without a base attack: `pgd`, `noise` and a user's function."""

import pytest
from support.digits import train_digit_cnn, write_digits

from vea_dist import Attack, InputError, run_experiment


def keep_images(models, images, labels, epsilon):
    return images


def keep_images_with_steps(models, images, labels, epsilon, steps):
    return images


@pytest.fixture
def run(tmp_path):
    source = write_digits(tmp_path / "images", 8)
    models = {"surrogates": {"a": train_digit_cnn(1)}, "targets": {"b": train_digit_cnn(0)}}
    data = {"source": source, "labels": source / "labels.csv", "out": tmp_path / "out"}
    return lambda **options: run_experiment(**data, **models, accelerator="cpu", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": keep_images, "base": "di"}, "base=di has no effect"),
        ({"method": keep_images, "steps": 3}, "steps=3 has no effect.*no parameter steps"),
        (
            {"method": keep_images_with_steps, "steps": 3, "method_arguments": {"steps": 4}},
            "steps=3 has no effect.*method_arguments",
        ),
    ],
)
def test_an_option_that_a_function_ignores_is_rejected(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Attack(train_digit_cnn(1), **options)
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not (tmp_path / "out").exists()


def test_a_grid_of_bases_runs_them_once_and_labels_them_without_one(run, tmp_path):
    grid = {"method": ["ens", "pgd", "noise", f"{__file__}:keep_images"], "base": ["i", "mi"]}
    names = ["ens_i", "ens_mi", "pgd", "noise", "test_base_attack.py-keep_images"]
    assert list(run(grid=grid, steps=2)) == names
    assert list(run(grid=grid, steps=2, stages="report")) == names
    page = (tmp_path / "out/report/index.html").read_text()
    assert "ens on mi" in page
    assert not any(f"{name} on " in page for name in ("pgd", "noise", "keep_images"))
    rows = (tmp_path / "out/report/success-cnn.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows[1:6]] == ["i", "mi", "", "", ""]
