"""Signatures stay literal, for IDEs and LightningCLI.

These tests hold them, the configs and the manual to the table.

`PYTHONPATH=tests python tests/options/test_table.py` prints the manual's table.
"""

import dataclasses
import inspect
import typing

import pytest

import leanadam
from leanadam.formats import FORMATS
from leanadam.gradients import SOURCES
from leanadam.options import keywords
from leanadam.options.table import OPTIONS
from leanadam.placement import PLACEMENTS
from leanadam.rules import RULES
from leanadam.weights import WEIGHT_MODES
from support.training import ROOT, make_params

SHARED = {name for name, option in OPTIONS.items() if option.scope != "rule"} - {"rule"}


def test_adams_signature_has_the_tables_options_and_defaults():
    parameters = dict(list(inspect.signature(leanadam.Adam).parameters.items())[1:])
    assert {name: each.default for name, each in parameters.items()} == {
        name: OPTIONS[name].default for name in (*SHARED, *RULES["adam"].keys)
    }


def test_the_typed_keywords_are_the_tables_and_have_the_signatures_types():
    hints, literal = typing.get_type_hints(keywords.AdamOptions), typing.get_type_hints(leanadam.Adam.__init__)
    assert {name for name in hints if OPTIONS[name].scope != "rule"} == SHARED
    assert hints == {name: literal[name] for name in hints}
    assert all(OPTIONS[name].scope == "optimizer" for name in typing.get_type_hints(keywords.Settings))


def test_each_literal_names_what_exists():
    assert set(typing.get_args(keywords.StateName)) == set(FORMATS)
    assert set(typing.get_args(keywords.WeightsName)) == {"auto", *WEIGHT_MODES}
    assert set(typing.get_args(keywords.PlacementName)) == set(PLACEMENTS)
    assert set(typing.get_args(keywords.GradientsName)) == set(SOURCES)


def test_a_config_has_every_option_that_text_can_give():
    defaults = {field.name: field.default for field in dataclasses.fields(leanadam.Config)}
    assert SHARED - defaults.keys() <= {
        "state",
        "state_overrides",
        "process_group",
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "announce",
    }
    assert defaults == {name: OPTIONS[name].default for name in defaults} | {"weight_decay": 1e-2}


@pytest.mark.parametrize("variant", leanadam.VARIANTS.values(), ids=leanadam.VARIANTS)
def test_a_variants_config_has_its_classs_defaults_and_help_for_each(variant):
    config = variant.config()
    by_config, by_class = config.build(make_params()[:2]), config.optimizer_class(make_params()[:2])
    assert (by_config.defaults, by_config.memory()) == (by_class.defaults, by_class.memory())
    assert all(config.options().values())
    with pytest.raises(TypeError, match="dampening"):
        config.optimizer_class(make_params(), dampening=0.9)


def table_for_the_manual():
    hints, rows = (
        typing.get_type_hints(leanadam.Adam.__init__),
        ["| Keyword | Default | Scope | Is |", "|---|---|---|---|"],
    )
    for option in (option for option in OPTIONS.values() if option.name in hints):
        names = typing.get_args(hints[option.name]) if typing.get_origin(hints[option.name]) is typing.Literal else ()
        choices = f" One of {', '.join(f'`{name}`' for name in names)}." if names else ""
        scope = "optimizer" if option.scope == "optimizer" else "group"
        rows.append(f"| `{option.name}` | `{option.default!r}` | {scope} | {option.help}{choices} |")
    return "\n".join(rows)


def test_the_manual_has_the_table():
    assert table_for_the_manual() in (ROOT / "docs/options.md").read_text()


if __name__ == "__main__":
    print(table_for_the_manual())
