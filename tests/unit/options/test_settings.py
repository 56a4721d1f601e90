"""Options, from the command line and from YAML as users type it."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vea_dist import InputError
from vea_dist.options import loader
from vea_dist.options.commands import AttackOptions, RunOptions
from vea_dist.options.experiment import ExperimentPlan
from vea_dist.storage import filesystem

REQUIRED = "data: d\nout: o\nsurrogates: [a, b]\n"


def parse_options(text):
    filesystem.write_atomic("memory://c.yaml", text if isinstance(text, bytes) else text.encode())
    return loader.build_options(AttackOptions, loader.read_config("memory://c.yaml"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8/255", 8 / 255),
        ("8 / 255", 8 / 255),
        ("'8./255'", 8 / 255),
        ("1e-2", 0.01),
        (".03", 0.03),
        ("0.0627", 0.0627),
        ("0", 0),
        ("", 16 / 255),
    ],
)
def test_numbers_parse_in_common_notations(text, value):
    assert parse_options(f"{REQUIRED}epsilon: {text}").epsilon == value


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffdata: d\r\nout: o\r\nsurrogates:\r\n- a\r\n- b\r\nshard_size: 10\r\nbase: mi+di\r\n",
        "---\n# mine\nData: d\nOUT: 'o'\nsurrogates: a, b\nshard-size: 010\n"
        "base: DI + MI\nmethod: VEA\n---\n",
        '{"data": "d", "out": "o", "surrogates": ["a", "b"], "shard_size": "10", "base": "mi+di"}',
        f"{REQUIRED}shard_size: 10.0\nbase: i+di+mi\nreweight: Yes".encode("utf-16"),
    ],
)
def test_equivalent_yaml_gives_equal_options(text):
    assert parse_options(text) == AttackOptions(
        data="d", out="o", surrogates=["a", "b"], shard_size=10, base="mi+di"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epsilom: 0.1", "Did you mean 'epsilon'"),
        ("n_calls: 3", "belongs to `vea tune`"),
        ("epsilon: 16", "16/255"),
        ("epsilon: 0,03", "must be a number.*0,03"),
        ("epsilon: 1/0", "fraction like 8/255"),
        ("epsilon: 0.001", "less than one 8-bit intensity level"),
        ("epsilon: .nan", "must be a number"),
        ("epsilon: nan", "finite"),
        ("steps: 2.5", "steps must be an integer"),
        ("steps: yes", "steps must be a number.*yes"),
        ("method: [ens, vea]", "method"),
        ("precision: 16", "not one of auto, int8, bf16, 32"),
        ("seed: 1\nSeed: 2", "given twice"),
        ("seed: 1\n---\nseed: 2", "one YAML document"),
        ("\tseed: 1", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("models: {m: {chekpoint: x}}", "models: m: .*Did you mean 'checkpoint'"),
        ("models: {m: {mean: [124, 116, 104]}}", "mean must be 1 or 3 numbers of at most 1"),
        ("extends: memory://c.yaml", "extends itself"),
    ],
)
def test_an_invalid_setting_is_rejected_with_its_cause(line, message):
    with pytest.raises(InputError, match=message):
        parse_options(REQUIRED + line)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("1/.,e-mi+", max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["mean", "size", "b", 1]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", AttackOptions.get_fields())
@given(VALUES)
def test_any_value_is_rejected_or_round_trips_through_yaml(name, value):
    try:
        options = loader.build_options(AttackOptions, yaml.safe_load(REQUIRED) | {name: value})
    except InputError:
        return
    assert parse_options(loader.format_yaml(options)) == options


@pytest.mark.parametrize("text", ["2027.10", "1e3", "1_0.5", "no", "On", ".inf", "1:30.0", "007"])
def test_strings_stay_as_typed(text):
    options = parse_options(
        f"data: d\nout: {text}\nsurrogates:\n- {text}\nmodels:\n  {text}:\n    checkpoint: {text}"
    )
    assert (options.out, options.surrogates) == (text, [text])
    assert options.models[text].checkpoint == text
    assert parse_options(loader.format_yaml(options)) == options


def test_inline_yaml_keeps_model_names_as_typed():
    values = {"data": "d", "out": "o", "surrogates": "a", "targets": "b", "tune": False}
    values |= {"models": "{1.10: {size: 32}}", "grid": "{surrogates: [[1.10]], q: [1e1]}"}
    reloaded = yaml.safe_load(loader.format_yaml(loader.build_options(RunOptions, values)))
    (run,) = ExperimentPlan.from_options(loader.build_options(RunOptions, reloaded)).runs.values()
    assert (list(run.attack.models), run.attack.surrogates) == (["1.10"], ["1.10"])
    assert run.attack.q == 10


def test_arguments_have_yaml_core_floats():
    arguments = "{eps: 1e-6, out: [1.5E3, -.5], data: true, quoted: '1e-6', name: 1e}"
    options = parse_options(f"{REQUIRED}models:\n  a:\n    arguments: {arguments}")
    expected = {"eps": 1e-6, "out": [1500.0, -0.5], "data": True, "quoted": "1e-6", "name": "1e"}
    assert options.models["a"].arguments == expected
    assert parse_options(loader.format_yaml(options)) == options


def test_print_config_redacts_strings_in_arguments(vea):
    arguments = "{k: hunter2, headers: {x: [hunter2]}, depth: 3}"
    Path("c.yaml").write_text(f"{REQUIRED}models:\n  a:\n    arguments: {arguments}")
    output = vea("attack", "--config", "c.yaml", "--print-config")
    expected = {"k": "<redacted>", "headers": {"x": ["<redacted>"]}, "depth": 3}
    assert yaml.safe_load(output)["models"]["a"]["arguments"] == expected
    with pytest.raises(InputError, match="replace <redacted>"):
        parse_options(output)
