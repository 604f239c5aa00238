"""What programs may rely on. Every line of `public_interface.txt` holds for good: add lines, and never change one.

`python tests/test_public_interface.py` prints today's.
"""

import argparse
import dataclasses
import inspect
import typing
from pathlib import Path

import leanadam
import leanadam_bnb
import leanadam_hf
import leanadam_lightning
from leanadam import cli
from leanadam.options import keywords
from leanadam.placement import Traffic
from leanadam.planner import report
from leanadam.step import memory

RETURNED = (memory.TensorReport, Traffic, report.PlanReport, report.Estimate)


def parameters(function):
    """Those that can be given by position on one line, since their order counts, and then the others one by one."""
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    texts = {each: str(each.replace(annotation=each.empty)) for each in found}
    yield f"({', '.join(text for each, text in texts.items() if each.kind < each.KEYWORD_ONLY)})"
    if keywords := [text for each, text in texts.items() if each.kind >= each.KEYWORD_ONLY]:
        yield from (f" takes {text}" for text in keywords)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, leanadam.Config):
        base = {(field.name, field.default) for field in dataclasses.fields(leanadam.Config)}
        for field in dataclasses.fields(value):
            if value is leanadam.Config or (field.name, field.default) not in base:
                yield f"{name} takes {field.name}={field.default!r}"
        yield f"{name} is a Config"
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    elif callable(value):
        yield from (name + text for text in parameters(value))
    inherited = vars(leanadam.Optimizer) if value is leanadam.Adam else {}  # pinned under the class that first had them
    for attribute, member in {**inherited, **vars(value)}.items() if inspect.isclass(value) else ():
        if isinstance(member, property) and not attribute.startswith("_"):
            yield f"{name}.{attribute}"
        elif attribute == "step" and value not in (leanadam.Optimizer, leanadam.Adam):
            continue  # torch gives each class a copy when it is first used
        elif inspect.isroutine(member) and not attribute.startswith(("_", "on_")):
            yield from describe(f"{name}.{attribute}", getattr(value, attribute))


def interface():
    for package in (leanadam, leanadam_hf, leanadam_lightning, leanadam_bnb.optim, leanadam_bnb.nn):
        for name in package.__all__:
            yield from describe(f"{package.__name__}.{name}", getattr(package, name))
    for kind in RETURNED:
        yield from describe(kind.__name__, kind)
    for name, variant in leanadam.VARIANTS.items():
        yield f"variant {name} is {variant.config.optimizer_class.__name__}"
    for option, hint in typing.get_type_hints(keywords.SharedOptions).items():
        if typing.get_origin(hint) is typing.Literal:
            yield from (f"option {option}={value}" for value in typing.get_args(hint))
    for command, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        yield from (
            f"leanadam {command} {flag}" for each in parser._actions for flag in each.option_strings or [each.dest]
        )


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, current = set(Path(__file__).with_name("public_interface.txt").read_text().splitlines()), set(interface())
    as_if_required = {line.replace("=None", "") for line in current if line.endswith(")")}  # it may become optional
    assert pinned - current - as_if_required == set(), "this would break programs"
    assert current - pinned == set(), "pin what is new"


if __name__ == "__main__":
    print("\n".join(interface()))
