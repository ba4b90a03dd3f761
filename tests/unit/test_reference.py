"""The reference pages list every command, option and setting that the code has."""

import argparse
import inspect
import re

import pytest

from refcomm import cli, config
from tests import jobs

REFERENCE = jobs.ROOT / "docs" / "reference"
FLAG = r"(?<![\w-])--?[a-zA-Z][\w-]*"


@pytest.fixture
def parser(monkeypatch):
    """The one that `refcomm` builds, taken when it is asked to parse."""
    built = []

    def stop(self, arguments):
        built.append(self)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        cli.main([])
    return built[0]


def flags_of(parser):
    return {flag for action in parser._actions if action.help != argparse.SUPPRESS for flag in action.option_strings}


def flags_in_tables(text):
    return set(re.findall(FLAG, " ".join(re.findall(r"^\| (`-[^|]*)\|", text, re.MULTILINE))))


def test_each_command_has_a_section_that_lists_exactly_its_options(parser):
    page = (REFERENCE / "commands.md").read_text()
    sections = dict(re.findall(r"^## refcomm (\w+)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE))
    (commands,) = (action.choices for action in parser._actions if action.dest == "command")
    listed = {name: flags_in_tables(text) for name, text in sections.items()}
    assert listed == {name: flags_of(command) - flags_of(parser) for name, command in commands.items()}
    assert flags_of(parser) <= set(re.findall(FLAG, page.partition("\n## ")[0]))


def test_each_setting_is_listed():
    setting = re.compile(r"\bREFCOMM_[A-Z_]+")
    read = set(setting.findall(inspect.getsource(config)))
    assert "REFCOMM_TIMEOUT" in read
    assert read <= set(setting.findall((REFERENCE / "settings.md").read_text()))
