"""A progress report that advances within a batch, since one batch can take minutes."""

from lightning.pytorch import Callback, LightningModule, Trainer

from vea_dist.progress import ProgressReporter


class ProgressCallback(Callback):
    """Reports rank 0's images, which take as long as any other rank's.

    Args:
        title: The start of each progress line.
        image_count: This rank's total; by default that of the Trainer's `ShardDataModule`.
    """

    def __init__(self, title: str, image_count: int | None = None) -> None:
        self.title, self.image_count = title, image_count
        self._reporter = ProgressReporter(title, 0)

    def advance(self, image_count: float) -> None:
        self._reporter.advance(image_count)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        total = self.image_count
        if total is None:
            total = trainer.datamodule.local_image_count  # type: ignore[attr-defined]
        suffix = f", 1 of {trainer.world_size} processes" * (trainer.world_size > 1)
        self._reporter = ProgressReporter(self.title + suffix, total)

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._reporter.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, _: BaseException) -> None:
        self._reporter.close(failed=True)
