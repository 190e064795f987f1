"""Control codes from a config, a file name, a plugin or a model stay text, wherever they are printed."""

import json
import logging

import pytest

import attnmux as am
from attnmux import errors
from attnmux.cli import generate, terminal
from attnmux.selection import disk_cache

CODES = "\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e"


def assert_text(*outputs):
    printed = "".join(map(str, outputs))
    assert "title" in printed and all(c.isprintable() or c == "\n" for c in printed), printed


@pytest.mark.parametrize("field", ["dtype", "model_type", "num_attention_heads"])
@pytest.mark.parametrize("name", ["explain", "tune"])
def test_from_a_config(command, tmp_path, name, field):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", field: CODES}))
    assert_text(*command(name, tmp_path))


def test_from_a_file_name(command, tmp_path):
    assert_text(*command("generate", tmp_path, "--prompt-file", tmp_path / CODES))
    assert_text(*command("bench", "--plot", tmp_path / CODES / "chart.svg"))


def test_in_the_errors_and_warnings_of_the_library(tmp_path):
    (tmp_path / CODES).touch()
    with pytest.raises(am.InputError) as raised:
        am.Export.load(tmp_path / CODES)
    with pytest.warns(am.FallbackWarning) as caught:
        errors.warn_fallback(CODES)
    assert_text(raised.value)
    assert_text(caught[0].message)


def test_in_what_other_libraries_print(command, capsys, caplog):
    command("--help")
    logging.getLogger("other").warning("\x1b[1mbold\x1b[0m %s", CODES)
    assert caplog.messages[0].startswith("bold ")
    assert_text(*caplog.messages)
    terminal.tell(CODES)
    assert_text(capsys.readouterr().err)


def test_in_a_traceback(command, monkeypatch):
    def fail():
        raise ValueError(CODES)

    monkeypatch.setattr(disk_cache, "clear", fail)
    status, *_ = command("cache", "clear")
    assert status.startswith("Traceback")
    assert_text(status)


def test_an_answer_loses_nothing_but_its_control_codes(capsys):
    text = "\tdéjà\N{NO-BREAK SPACE}vu \N{WOMAN}\N{ZERO WIDTH JOINER}\N{ROCKET} C:\\new\n"
    generate._EscapingStreamer(None).on_finalized_text(text + "\x1b[2J")
    assert capsys.readouterr().out == text + "\\x1b[2J"
