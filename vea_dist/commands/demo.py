"""`vea demo`: the whole pipeline on the small ensemble, with images that a dependency ships."""

import tempfile
from importlib import metadata
from pathlib import Path

from vea_dist.commands.dispatch import run_command
from vea_dist.options.commands import AuditOptions, DemoOptions, RunOptions
from vea_dist.options.experiment import ExperimentPlan, derive_options, get_clean_location
from vea_dist.options.loader import build_options, read_config
from vea_dist.progress import output_logger
from vea_dist.storage import filesystem
from vea_dist.storage.ownership import Files, OwnedFiles
from vea_dist.storage.schemas import GALLERY_SUFFIX

FIGURE_NAME = "demo.png"
# Base names in scikit-image, whose directories change between releases. All five of the demo's
# models classify these correctly.
SAMPLE_IMAGES = {"camera.png": "camera.png", "cat.png": "chelsea.png", "coffee.png": "coffee.png"}


def demo(options: DemoOptions) -> None:
    """Run the paper's tuning and attack, and then audit one target in `audit/`."""
    with tempfile.TemporaryDirectory() as directory:
        source = options.source or _copy_sample_images(Path(directory))
        overrides = {"source": source, "out": options.out, "devices": 1}
        overrides["allow_chance"] = bool(options.source)  # its photos may show no ImageNet class
        experiment = build_options(RunOptions, read_config("demo") | overrides)
        *_, last_run = ExperimentPlan.from_options(experiment).runs.values()
        gallery = filesystem.get_sidecar_path(last_run.evaluate.out, GALLERY_SUFFIX)

        def find_gallery_copies(files: Files) -> list[str]:
            return [name for name in files if files[name] == filesystem.read_if_file(gallery)]

        output = OwnedFiles(options.out, "demo", [FIGURE_NAME], find_gallery_copies)
        output.record_existing_files()  # before the run replaces the gallery
        run_command("run", experiment)
    output.replace({FIGURE_NAME: filesystem.read(gallery)})
    figure = filesystem.join(options.out, FIGURE_NAME)
    output_logger.info("Clean images, adversarial images and amplified perturbations: %s\n", figure)
    audit_overrides = {
        "data": get_clean_location(experiment),
        "targets": experiment.targets[:1],
        "out": filesystem.join(options.out, "audit"),
    } | dict.fromkeys(("source", "labels", "steps"))
    run_command("audit", derive_options(AuditOptions, experiment, **audit_overrides))


def _copy_sample_images(directory: Path) -> str:
    files = metadata.files("scikit-image") or ()
    for name, base_name in SAMPLE_IMAGES.items():
        image = next(path for path in files if path.name == base_name)
        (directory / name).write_bytes(image.read_binary())
    return str(directory)
