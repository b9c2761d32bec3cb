"""Every import, call and flag that the release accepted is still accepted."""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import icefall_stable
from tests.released import interface
from tests.released.commands import read_record

MODULES = read_record("modules")
FLAGS = read_record("flags")


def signature_of(parameters):
    """The inverse of `interface.parameters`, with None for each default."""
    spelled = ", ".join(f"{one}None" if one.endswith("=") else one for one in parameters)
    return inspect.signature(eval(f"lambda {spelled}: None"))


def extreme_calls(signature):
    """Calls with the fewest and the most arguments, by position and by keyword. Each value is a parameter's name."""
    parameters = signature.parameters.values()
    kinds = {one.kind for one in parameters}
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    for given in (named, [one for one in named if one.default is one.empty]):
        for last_kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD):
            args = [one.name for one in given if one.kind <= last_kind]
            yield args, {one.name: one.name for one in given if one.kind > last_kind}
    args = [one.name for one in named if one.kind != one.KEYWORD_ONLY]
    kwargs = {one.name: one.name for one in named if one.kind == one.KEYWORD_ONLY}
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        yield [*args, "one_more"], kwargs
    if inspect.Parameter.VAR_KEYWORD in kinds:
        yield args, {**kwargs, "one_more": "one_more"}


def accepts_released_calls(current, released):
    """Whether each released call binds, and no argument lands in a parameter of another name."""
    signature = signature_of(current)
    for args, kwargs in extreme_calls(signature_of(released)):
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return False
        if any(isinstance(value, str) and value != name for name, value in bound.arguments.items()):
            return False
    return True


def changed_calls(name, current, released):
    if current is None or not accepts_released_calls(current, released):
        yield f"{name}({', '.join(released)}) is now {name}({', '.join(current or [])})"


def breaks(module, name, released):
    if not hasattr(module, name):
        yield f"{name} is gone"
        return
    value = getattr(module, name)
    if released.get("parameters") is not None:
        yield from changed_calls(name, interface.parameters(value), released["parameters"])
    # A property may have become a field or a parameter of the constructor, which the class need not have itself.
    for attribute in released.get("attributes", ()):
        if not hasattr(value, attribute) and attribute not in inspect.signature(value).parameters:
            yield f"{name}.{attribute} is gone"
    for method, parameters in released.get("methods", {}).items():
        if hasattr(value, method):
            yield from changed_calls(f"{name}.{method}", interface.method_parameters(value, method), parameters)
        else:
            yield f"{name}.{method} is gone"


@pytest.mark.parametrize("path", MODULES)
def test_a_module_has_its_released_names_and_they_take_their_released_calls(path):
    module = import_module(path)
    names = {name: released for name, released in MODULES[path].items() if name != "logger"}  # the module's own
    found = [problem for name, released in names.items() for problem in breaks(module, name, released)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        ("a b= * c=", True),
        ("a= b= new= * c= other=", True),
        ("a b= c=", True),
        ("*args **kwargs", True),
        ("a new= b= * c=", False),
        ("a b= * c= new", False),
        ("a b * c=", False),
        ("a * b= c=", False),
        ("a / b= * c=", False),
        ("renamed b= * c=", False),
        ("a b=", False),
    ],
)
def test_the_check_of_calls_tells_an_addition_from_a_break(current, accepted):
    assert accepts_released_calls(current.split(), ["a", "b=", "*", "c="]) == accepted


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_accepts_its_released_flags(command):
    flags = dict(FLAGS[command])
    positionals = flags.pop("positionals")
    interface.parse(command, positionals)
    for switch in (flag for flag, released in flags.items() if not released["values"]):
        interface.parse(command, [*positionals, switch])
    # Round n gives each flag its nth value, if it has that many.
    for n in range(max((len(released["values"]) for released in flags.values()), default=0)):
        pairs = [(flag, released["values"][n]) for flag, released in flags.items() if released["values"][n:]]
        interface.parse(command, [*positionals, *(word for pair in pairs for word in pair)])


HELP_WITHOUT_HEAVY_IMPORTS = """
import runpy, sys

def check(what):
    assert not {"lhotse", "transformers"} & sys.modules.keys(), f"{what} loads lhotse or transformers"

import icefall_stable
check("import icefall_stable")
for command in ["", *sys.argv[1:]]:
    sys.argv = ["icefall-stable", *command.split(), "--help"]
    try:
        runpy.run_module("icefall_stable", run_name="__main__")
    except SystemExit as end:
        assert not end.code, command
    check(f"{command} --help")
"""


def test_import_and_help_load_neither_lhotse_nor_transformers():
    commands = [command for command in FLAGS if not command.startswith("prepare.sh")]
    done = subprocess.run(
        [sys.executable, "-c", HELP_WITHOUT_HEAVY_IMPORTS, *commands],
        cwd=Path(icefall_stable.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage:") == len(commands) + 1
