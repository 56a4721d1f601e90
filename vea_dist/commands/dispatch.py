"""Runs a command by name, under a launcher if it uses devices."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from vea_dist.distributed.launcher import launch
from vea_dist.options.fields import BaseOptions
from vea_dist.options.groups import DeviceOptions, SlurmOptions


def run_command(command: str, options: BaseOptions, keep_process_group: bool = True) -> Any:
    """Return the command's result. Its module is imported only in the processes that run it.

    Args:
        command: The name of a module in this package, and of the function in it.
        options: The command's options.
        keep_process_group: Under an external launcher, keep the group for the next command.
    """
    import_path = f"vea_dist.commands.{command}:{command}"
    if not isinstance(options, DeviceOptions) or isinstance(options, SlurmOptions):
        return resolve_name(import_path)(options)
    return launch(partial(_run_on_rank, import_path), options, keep_process_group)


def _run_on_rank(import_path: str, options: DeviceOptions, distributed: Any) -> Any:
    from vea_dist.pipeline.run_context import RunContext

    return resolve_name(import_path)(options, RunContext.from_options(options, distributed))
