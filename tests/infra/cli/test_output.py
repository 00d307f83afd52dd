import sys
from operator import itemgetter

from aether_stack import output


def test_control_characters_in_a_table_are_escaped(capsys):
    output.print_table(["\x1b]0;title\x07\r\nnext\x9b2J\u202e"], {"name": str})
    assert capsys.readouterr().out == "NAME\n" + r"\x1b]0;title\x07\r\nnext\x9b2J\u202e" + "\n"


def test_columns_are_aligned_with_wide_characters(capsys):
    output.print_table([("請求", 1), ("abcde", None)], {"id": itemgetter(0), "n": itemgetter(1)})
    assert capsys.readouterr().out.splitlines() == ["ID     N", "請求   1", "abcde  -"]


def test_progress_is_rendered_only_on_a_terminal(capsys, monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(output, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda is_terminal=is_terminal: is_terminal)
        with output.show_progress("Sending", 4) as advance_progress:
            advance_progress(2)
        assert (f"[{'#' * 15}{'.' * 15}] 2/4" in capsys.readouterr().err) == is_terminal
