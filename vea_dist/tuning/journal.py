"""The journals of a search, one for each surrogate beside the parameters file, and their merge."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import (
    create_or_verify_fingerprint,
    read_fingerprint,
    verify_fingerprint,
)
from vea_dist.storage.fingerprint_schemas import TuningFingerprint
from vea_dist.storage.schemas import RunFingerprint, Trial, TunedParameters, TuningJournal


class TrialId(NamedTuple):
    strategy: str
    number: int


@dataclass
class JournalDirectory:
    """The journals that belong to the parameters file at `params_path`."""

    params_path: str
    _last_write_time: float = field(default=-math.inf, init=False)

    @property
    def path(self) -> str:
        return filesystem.get_sidecar_path(self.params_path, ".journal")

    def read_fingerprint(self) -> RunFingerprint | None:
        return read_fingerprint(self.path)

    def read(self, surrogate_index: int, fingerprint: TuningFingerprint) -> TuningJournal:
        """Return a surrogate's journal, which is empty if its search has not begun."""
        journal = TuningJournal.read_if_exists(self._get_journal_path(surrogate_index))
        verify_fingerprint(self.path, fingerprint, self.path)
        return journal or TuningJournal()

    def write(
        self, surrogate_index: int, journal: TuningJournal, fingerprint: TuningFingerprint
    ) -> None:
        create_or_verify_fingerprint(self.path, fingerprint, self.path)
        location = self._get_journal_path(surrogate_index)
        interval = filesystem.get_min_write_interval(location)
        time.sleep(max(0, self._last_write_time + interval - time.monotonic()))
        journal.write(location)
        self._last_write_time = time.monotonic()

    def sum_seconds(self, surrogate_count: int) -> float | None:
        """Return the duration of the searches, or None if a journal no longer exists."""
        paths = map(self._get_journal_path, range(surrogate_count))
        journals = [TuningJournal.read_if_exists(path) for path in paths]
        return sum(journal.seconds for journal in journals if journal) if all(journals) else None

    def _get_journal_path(self, surrogate_index: int) -> str:
        return filesystem.join(self.path, f"surrogate-{surrogate_index}.json")


def list_pending_trials(journal: TuningJournal, trial_count: int) -> list[TrialId]:
    return [
        TrialId(strategy, number)
        for strategy in DEFAULT_AUGMENTATION_PARAMS
        for number in range(len(journal.calls.get(strategy, [])), trial_count)
    ]


def get_best_trial(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.score)


def merge_journals(journals: Mapping[str, TuningJournal]) -> TunedParameters:
    """Return the best parameters in the finished journals, which are keyed by surrogate."""
    parameters = TunedParameters(params={name: {} for name in journals})
    for name, journal in journals.items():
        parameters.search[name] = journal.calls
        for strategy, trials in journal.calls.items():
            best = get_best_trial(trials)
            parameters.params[name][strategy] = best.values
            if sum(trial.success == best.success for trial in trials) > max(1, len(trials) / 2):
                parameters.flat.append(f"{name} {strategy}")
    return parameters
