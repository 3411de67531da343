import io
import re
import sys

JOB = {"env": "CartPole-v1", "stop": {"steps": 8000, "return": 475}, "progress": True}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_live_panel(train, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    train(**JOB)
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue())
    for row in ("progress +━", "of 8,000", r"\(target 475\) +[▁-█]{3}", r"steps/s +\d", r"staleness +\d"):
        assert re.search(row, shown)
    assert terminal.getvalue().count("\x1b[?25l") == terminal.getvalue().count("\x1b[?25h") == 1  # The cursor is back.


def test_elsewhere_there_are_plain_lines_on_standard_error(train, capsys):
    run = train(**JOB)
    output, errors = capsys.readouterr()
    assert output == "" and "\x1b" not in errors and "\r" not in errors
    assert errors.splitlines()[-1].startswith(f"steps {run.summary['steps']:,} | ")
