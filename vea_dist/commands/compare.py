"""`vea compare`: the paired difference between two runs."""

from vea_dist.options.commands import CompareOptions
from vea_dist.report import console
from vea_dist.storage.schemas import EvaluationResults


def compare(options: CompareOptions) -> str:
    """Compare the attack success rates (ASR) of two results files, paired by image.

    Args:
        options: The command's options.

    Returns:
        A text table of the differences and their 95% confidence intervals.
    """
    first, second = (EvaluationResults.read(location) for location in options.results)
    title = f"{options.results[0]} minus {options.results[1]}, in percentage points of ASR"
    return f"{title}\n{console.format_difference(first, second)}"
