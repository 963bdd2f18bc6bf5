import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from shardkit.cli.summaries import show_summary
from shardkit.progress import reporting
from shardkit.stages.summary import Summary
from tests.support.inline import cli
from tests.support.sources import class_names, write_tree


def test_pack_and_info_print_one_json_document(source, dest):
    write_tree(source, class_names(9))
    packed = cli("pack", source, dest, "--num-shards", "2", "--json")
    assert json.loads(packed.stdout)["splits"]["train"]["shards"] == 2
    assert "Packing: 9 images" in packed.stderr
    assert json.loads(cli("info", dest, "--json").stdout)["classes"] == ["cat", "dog", "owl"]
    assert "is up to date" in cli("pack", source, dest).stdout


@pytest.mark.parametrize("name", app.commands)
def test_an_option_needs_its_value_which_may_begin_with_a_dash(name):
    command = app.commands[name]
    paths = ["a", "b"][: 2 if name in ("pack", "unpack") else 1]
    assert command.make_context(name, [*paths, "--json"]).params["json"] is True
    for option in command.params:
        if option.param_type_name == "option" and not option.is_flag:
            missing = CliRunner().invoke(app, [name, *paths, option.opts[0]])
            assert (missing.exit_code, "requires an argument" in missing.output) == (2, True)
            given = command.make_context(name, [*paths, option.opts[0], "-1"]).params
            assert given[option.name] in ("-1", -1, ("-1",))


@pytest.mark.parametrize("closed", [[1], [2], [0, 1, 2]])
def test_a_pack_needs_no_standard_stream(source, dest, closed):
    write_tree(source, class_names(9))
    closing = " ".join(f"{descriptor}>&-" for descriptor in closed)
    program = [sys.executable, "-m", "shardkit", "pack", source, dest]
    assert subprocess.call(["sh", "-c", f'exec "$@" {closing}', "sh", *program]) == 0
    assert shardkit.verify(dest).records == 9


def test_a_name_that_the_terminal_cannot_encode_is_escaped(source, dest):
    write_tree(source, ["猫/1.jpg", "dog/2.jpg"])
    packed = cli("pack", source, dest, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (packed.returncode, r"dog, \u732b" in packed.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["pack", "nowhere", "out"], 1, "does not exist"),
        (["pack", "a"], 2, "Give SOURCE and DEST"),
        (["pack", "a", "b", "--shard-sise", "1MB"], 2, "Did you mean --shard-size?"),
        (["pack", "a", "b", "--shard-size", "0"], 2, "--shard-size must be"),
        (["pack", "s3://a", "b"], 2, "neither a local path nor gs://"),
        (["info", "."], 1, "not a shardkit dataset"),
        (["info", ".", "--jsno"], 2, "--json"),
        (["pakc"], 2, "pack"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_code(tmp_path, arguments, status, message):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_names_cannot_steer_the_terminal(source, dest):
    write_tree(source, ["[bold]a\x1b[2J/1.jpg", "b/1.jpg"])
    for arguments in (["pack", source, dest], ["info", dest]):
        assert r"[bold]a\x1b[2J" in cli(*arguments).stdout


def test_help_groups_the_options_and_loads_no_heavy_library():
    result = cli("pack", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    for part in ("Examples:", "Shards", "List files", "--shard-size"):
        assert part in result.stdout
    common = result.stdout.split("Common options:")[1].split("\n\n")[0]
    assert "--dry-run" in common and result.stdout.index(common) < result.stdout.index("Shards:")
    assert not {"numpy", "pyarrow", "apache_beam", "PIL"} & set(result.stderr.split())
    assert cli("--version").stdout == f"shardkit {shardkit.__version__}\n"


def test_a_terminal_gets_a_bar_with_rate_and_time_left(source, dest):
    write_tree(source, class_names(9))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "shardkit", "pack", source, dest]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        screen = b""
        while b" left" not in screen:
            screen += os.read(ours, 65_536)
    os.close(ours), os.close(theirs)
    assert b"9 of 9 images" in screen


def test_a_log_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("shardkit.progress.SECONDS_BETWEEN_LINES", 0)
    with reporting(True) as progress:
        progress.stage("Packing", 2000)
        progress.advance(1500)
    assert "Packing: 1,500 of 2,000 images, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runner", "flags", "hint"),
    [("DirectRuner", [], "DirectRunner"), ("DirectRunner", ["--num_wrkers=2"], "--num_workers")],
)
def test_a_dry_run_checks_the_runner_and_its_flags(source, dest, runner, flags, hint):
    write_tree(source, class_names(3))
    with pytest.raises(shardkit.UsageError, match=f"Did you mean {hint}"):
        shardkit.pack(source, dest, dry_run=True, runner=runner, beam_args=flags)


def test_beams_own_dry_run_claims_no_count(capsys):
    show_summary(Summary(status="dry_run", dest="gs://bucket/shards"))
    assert capsys.readouterr().out == "Dry run: nothing was submitted.\n"
