"""The command line: help, flags and start-up imports."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from vea_dist import cli
from vea_dist.options.commands import COMMANDS
from vea_dist.options.fields import is_required

REQUIRED_GROUP = "required, as flags or in --config"


def read_help(command, capsys):
    """Return the usage line of `vea COMMAND --help`, and its sections by title."""
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    header, *parts = re.split(r"^(\S.*):$", capsys.readouterr().out, flags=re.MULTILINE)
    return header.splitlines()[0], dict(zip(parts[::2], parts[1::2], strict=True))


def list_option_names(section):
    return [flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", section, re.MULTILINE)]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_option_in_one_titled_group(command, capsys):
    _, sections = read_help(command, capsys)
    assert list_option_names(sections.pop("options")) == ["config", "print_config"]
    groups = [list_option_names(section) for section in sections.values()]
    assert sorted(name for group in groups for name in group) == sorted(
        COMMANDS[command].get_names()
    )
    assert max(map(len, groups)) <= 20


@pytest.mark.parametrize("command", COMMANDS)
def test_help_marks_the_required_options(command, capsys):
    usage, sections = read_help(command, capsys)
    expected = {
        name for name, field in COMMANDS[command].get_fields().items() if is_required(field)
    }
    assert set(list_option_names(sections.get(REQUIRED_GROUP, ""))) == expected
    assert set(re.findall(r" --(\w+)", usage)) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command, capsys):
    program, *argv = shlex.split(read_help(command, capsys)[1]["example"])
    assert (program, argv[0]) == ("vea", command)
    assert cli.main([*argv, "--print-config"]) == 0, capsys.readouterr().err


def test_help_and_validation_import_no_heavy_library():
    script = f"""
import contextlib, sys
from vea_dist.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
main("attack --data d --out o --surrogates a --epsilon 16".split())
assert not {{"torch", "lightning", "timm", "numpy"}} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("usage: vea") == len(COMMANDS)


def test_flags_override_the_config_in_print_config(vea):
    Path("c.yaml").write_text(
        "data: d\nout: o\nsurrogates: [a, b]\nsteps: 3\nseed: 4\ntargeted: true"
    )
    argv = "--config c.yaml --steps 5 --surrogates x y --targeted false --print-config"
    output = yaml.safe_load(vea("attack", *argv.split()))
    assert [output[key] for key in ("steps", "seed", "surrogates", "targeted", "q")] == [
        5,
        4,
        ["x", "y"],
        False,
        3,
    ]


def test_invalid_flags_are_rejected(vea):
    assert "Did you mean '--shard-size'" in vea.run_expecting_error("prepare", "--shard_size", "3")
    assert "source is required" in vea.run_expecting_error("prepare", out="o")
    assert "lists one twice" in vea.run_expecting_error(
        "attack", data="d", out="o", surrogates=["one", "one"]
    )
    assert "table1" in vea.run_expecting_error("run", "--config", "table9")
