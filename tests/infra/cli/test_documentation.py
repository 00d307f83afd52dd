"""Every setting and command is documented."""

import re

from aether_stack.cli.main import COMMANDS
from support import ROOT


def read_files(*patterns):
    return "\n".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))


def find_setting_names(text):
    return set(re.findall(r"\bAETHER_\w*[A-Z]\b", text))


DOCUMENTATION = read_files("*.md", "docs/*.md")
SETTINGS = find_setting_names(
    read_files(*(f"{directory}/**/*.py" for directory in ("sdk", "ingest_fn", "dashboard", "infra")))
)


def test_every_setting_is_documented():
    assert "AETHER_DATA_DIR" in SETTINGS
    assert SETTINGS - find_setting_names(DOCUMENTATION) == set()


def test_every_setting_in_the_example_file_exists():
    assert find_setting_names(read_files(".env.example")) - SETTINGS == set()


def test_every_command_is_in_the_table_of_commands():
    table = read_files("docs/cli.md").partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    assert set(re.findall(r"`([a-z]+)", first_cells)) == set(COMMANDS)
