import pkgutil
import subprocess
import sys

import pytest

from aether_stack.cli import commands, main


def test_command_table_lists_every_command_module():
    assert list(main.COMMANDS) == sorted(module.name for module in pkgutil.iter_modules(commands.__path__))


@pytest.mark.parametrize("command", [None, *main.COMMANDS])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main([command, "--help"] if command else [])
    assert f"usage: aether-observer {command or ''}" in capsys.readouterr().out


def test_invalid_setting_prints_an_error_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", "example")
    assert main.main(["history", "acme", "claims"]) == 1
    assert capsys.readouterr().err.startswith("error: AETHER_MONITORING_DASHBOARD_URL must be a URL")


def test_top_level_help_imports_no_command():
    code = (
        "import sys; from aether_stack.cli import main; main._build_top_level_parser(); print(*sys.modules)"
    )
    imported_modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "aether_stack.cli.commands" not in imported_modules
    assert "httpx" not in imported_modules
