"""The `vea` command: argument parsing, logging set-up and exit codes."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, get_args, get_origin

from vea_dist import __version__
from vea_dist.errors import InputError, format_suggestion, redact
from vea_dist.interrupt import EXIT_INTERRUPTED, InterruptWatchdog
from vea_dist.options.commands import COMMANDS, EXAMPLES
from vea_dist.options.fields import BaseOptions, format_flag, get_choices, is_required
from vea_dist.progress import log_to_console

DESCRIPTION = "Measure the adversarial robustness of image classifiers that you own or may test."
EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_GATE_FAILED = 1, 2, 3


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _build_parser() -> _ArgumentParser:
    parser = _ArgumentParser(prog="vea", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, options_class in COMMANDS.items():
        fields = options_class.get_fields().values()
        required = [f"{format_flag(f.name)} {f.name.upper()}" for f in fields if is_required(f)]
        subparser = subparsers.add_parser(
            command,
            help=options_class.__doc__,
            description=options_class.__doc__,
            epilog=f"example:\n  {EXAMPLES[command]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            usage=" ".join(["vea", command, *required, "[--config FILE] [options]"]),
        )
        _add_arguments(subparser, options_class)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, options_class: type[BaseOptions]) -> None:
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="A YAML file of these options, or a shipped config's name. Later values override.",
    )
    parser.add_argument("--print-config", action="store_true", help="Print the settings and exit.")
    groups = {"required": parser.add_argument_group("required, as flags or in --config")}
    fields = options_class.get_fields()
    for base in options_class.__mro__[:-1]:  # the most specific options come first
        for name in base.__annotations__:
            if field := fields.pop(name, None):
                title = "required" if is_required(field) else _get_group_title(base)
                if title not in groups:
                    groups[title] = parser.add_argument_group(title)
                groups[title].add_argument(format_flag(name), **_describe_argument(field))


def _get_group_title(options_class: type) -> str:
    return vars(options_class).get("HELP_GROUP", "attack method")


def _describe_argument(field: dataclasses.Field[Any]) -> dict[str, Any]:
    help_text = field.metadata["help"].replace("%", "%%")
    if field.default not in (None, dataclasses.MISSING):
        help_text += f" Default: {str(field.default).lower()}."
    metavar = "|".join(get_choices(field.type)) or field.name.upper()
    argument = {"help": help_text, "metavar": metavar}
    if field.type is bool:
        return argument | {"nargs": "?", "const": True, "metavar": "true|false"}
    types = (field.type, *get_args(field.type))
    is_list = list in map(get_origin, types) and field.name != "grid"
    if field.name == "size":
        return argument | {"nargs": "+"}
    return argument | {"nargs": "+", "action": "extend"} if is_list else argument


def _execute(argv: Sequence[str]) -> int:
    # `fabric run` needs a `--` before our options, and some versions pass it on.
    namespace, unknown = _build_parser().parse_known_args([arg for arg in argv if arg != "--"])
    values = vars(namespace)
    command, print_config = values.pop("command"), values.pop("print_config", False)
    if unknown:
        flags = map(format_flag, COMMANDS[command].get_names())
        raise InputError(f"Unknown option {unknown[0]!r}.{format_suggestion(unknown[0], flags)}")

    from vea_dist.commands.dispatch import run_command
    from vea_dist.options.loader import format_yaml, load_options

    options = load_options(command, values)
    if print_config:
        print(redact(format_yaml(options, redact_arguments=True)), end="")
        return 0
    result = run_command(command, options, keep_process_group=False)
    if command in ("compare", "verify"):
        print(result)
    if command == "audit" and result.gate and result.gate.outcome != "pass":
        return EXIT_GATE_FAILED
    return 0


def main(argv: Sequence[str] | None = None, watchdog: InterruptWatchdog | None = None) -> int:
    """Run one command, and return its exit code."""
    watchdog = watchdog or InterruptWatchdog()
    try:
        with log_to_console():
            return _execute(sys.argv[1:] if argv is None else argv)
    except BaseException as error:
        # A library may wrap the KeyboardInterrupt in an exception of its own.
        if isinstance(error, KeyboardInterrupt) or watchdog.is_interrupted:
            watchdog.report()
            return EXIT_INTERRUPTED
        if not isinstance(error, InputError | OSError):
            raise
        print("vea: error:", redact(" ".join(str(error).split())), file=sys.stderr)
        return EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_FAILURE


def run() -> NoReturn:
    """The entry point of the `vea` program."""
    from vea_dist.runtime.memory import disable_malloc_trim

    disable_malloc_trim()
    watchdog = InterruptWatchdog()
    watchdog.start()
    sys.exit(main(watchdog=watchdog))
