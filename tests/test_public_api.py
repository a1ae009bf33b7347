"""The public names are documented, typed, and the same in each interface."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest
from support import ROOT

import kernelexec
import kernelexec.agents
from kernelexec.backends.local.session import LocalSession
from kernelexec.backends.session_methods import SessionMethods
from kernelexec.config import keywords
from kernelexec.config.scope import Layer
from kernelexec.config.settings import names_in

PUBLIC = {name: getattr(module, name) for module in (kernelexec, kernelexec.agents) for name in module.__all__}


def own_members(cls):
    """The public methods and properties that the project wrote, by name."""
    written = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("kernelexec"):
            written |= vars(base)
    kinds = (property, classmethod, type(own_members))
    return {name: value for name, value in written.items() if isinstance(value, kinds) and not name.startswith("_")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_its_methods_have_docstrings(name):
    value = PUBLIC[name]
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")  # A dataclass makes one up.
    members = own_members(value) if inspect.isclass(value) else {}
    assert [member for member in members if not inspect.getdoc(getattr(value, member))] == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if doctest.DocTestFinder().find(value, name)])
def test_the_examples_in_docstrings_hold(name, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELEXEC_TOKEN", server.token)
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs=PUBLIC | {"kernelexec": kernelexec}):
        for example in test.examples:
            example.source = example.source.replace("http://127.0.0.1:8000", server.url)
        runner.run(test)
    assert runner.failures == 0


def test_the_typed_keywords_are_the_settings():
    settings = set(kernelexec.Settings.model_fields)
    of_a_call = settings - set(names_in(Layer.INTERPRETER))
    assert keywords.InterpreterKeywords.__optional_keys__ == settings
    assert keywords.CallKeywords.__optional_keys__ == of_a_call
    assert keywords.SandboxKeywords.__optional_keys__ == of_a_call - set(names_in(Layer.CELL))


@pytest.mark.parametrize("name", ["Interpreter", "Session"])
def test_the_blocking_interface_has_every_method_of_the_async_one(name):
    methods = {member for member, value in own_members(PUBLIC[f"Async{name}"]).items() if inspect.isfunction(value)}
    assert methods - {"offer_now"} <= own_members(PUBLIC[name]).keys()  # That one is `offer`, blocking.


def test_the_local_session_carries_out_every_declared_method():
    assert own_members(SessionMethods).keys() <= vars(LocalSession).keys()


def test_mypy_finds_a_users_mistakes_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(
        """import kernelexec
box = kernelexec.Interpreter(memory="1GiB", spares=1)
text: str = box.run("1", timeout=5, packages=["a"], files={"a": b""}).output
sizes: dict[str, int] = box.session(language="r").list_files()
kernelexec.Interpreter(memroy="1GiB")  # wrong
box.run("1", timeout="5")  # wrong
box.run("1", spares=1)  # wrong
box.session(runtime="qemu")  # wrong
box.session().download(1)  # wrong
kernelexec.run("1", cpus="2")  # wrong
"""
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(program.read_text().splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report
