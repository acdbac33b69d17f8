"""`offramp conform --report` writes a true report, safe to post, whatever the engine does."""

import os
import re
import signal as signals
import subprocess
import sys

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import offramp
from faulty_install import installed_toy  # noqa: F401
from offramp._tools.cli import main
from offramp.testing import Result
from offramp.testing._hardware_text import Record, markdown
from offramp.testing._privacy import scrub

LEAKY = ["--op", "view.LeakyRelu"]
HOSTILE = (
    "```\n<img src=x> | `a` @octocat\n````\n</details>\n# Title [a](http://a.b) \x1b[31m\udcff"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.md"


def run(path, *args, backend="toy", **run_options):
    settings = [f"--run-option=toy:{name}={value}" for name, value in run_options.items()]
    return CliRunner().invoke(main, ["conform", backend, "--report", str(path), *settings, *args])


def top(path):
    return path.read_text().partition("## Machine")[0]


def scripts(text):
    return [token.content for token in MarkdownIt().parse(text) if token.info == "python"]


def test_a_report_names_the_machine_and_counts_each_group(path):
    result = run(path, *LEAKY, "--op", "probe.toy", "--op", "model.saved", engine="native")
    assert result.exit_code == 0 and f"Wrote {path}" in result.stderr
    assert "**REAL ENGINE" in top(path) and "INCOMPLETE" not in top(path)
    assert "**0 of 19 samples failed.** 12 ran wholly on the engine" in top(path)
    text = path.read_text()
    for part in "offramp", "torch", "Python", "OS", "CPU":
        assert re.search(rf"^\| {part} \| `.+` \|$", text, re.MULTILINE)
    assert "| offramp-toy | `1.0` |" in text and "| Chip | `Toy 9` |" in text
    assert "engine='native'" in text and "R58M123" not in text
    assert "| Operators | 9 | 2 | 0 | 0 | 0 |" in text
    assert "| The plugin's probes | 2 | 0 | 0 | 0 | 0 |" in text
    assert "| Save and load | 0 | 4 | 0 | 0 | 0 |" in text


def test_a_simulator_is_named_with_the_reason(path):
    assert run(path, *LEAKY, message="libtoy.so is missing").exit_code == 0
    assert re.search(r"\*\*SIMULATOR: .*\n\n```text\nlibtoy.so is missing", top(path))
    assert "REAL" not in top(path)


def test_each_reproducer_shows_its_fault_under_the_run_options(path, tmp_path):
    assert run(path, *LEAKY, "--op", "probe.toy", fault="wrong", cache=tmp_path).exit_code == 1
    assert str(tmp_path) not in path.read_text()
    found = scripts(path.read_text())
    assert len(found) == 2
    for script in found:
        assert "The value of cache is private" in script
        with pytest.raises(AssertionError, match="wrong"):
            exec(script, {})
        exec(script.replace("'fault': 'wrong'", "'fault': ''"), {})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"engine": "absent", "message": "no driver"}, "no driver"),
        ({"engine": "abort"}, "SIGABRT"),
        ({"engine": "native", "fault": "no_start", "message": "no firmware"}, "no firmware"),
        pytest.param({"engine": "hang"}, "within 10 seconds", marks=pytest.mark.slow),
    ],
)
def test_an_engine_that_does_not_start_gives_a_report(path, options, reason):
    result = run(path, "--timeout", "10" if "within" in reason else "120", **options)
    assert result.exit_code == 1 and reason in result.stderr
    assert "THE ENGINE DID NOT START" in top(path) and reason in top(path)
    assert "REAL" not in top(path) and "| torch |" in path.read_text()


@pytest.mark.parametrize("code", ["import os; os.abort()", "import a_missing_library"])
def test_a_plugin_that_does_not_load_gives_a_report(path, installed_toy, code):  # noqa: F811
    module = installed_toy / "offramp_toy.py"
    source = module.read_text()
    module.write_text(code)
    try:
        assert run(path).exit_code == 1
    finally:
        module.write_text(source)
    assert re.search("DID NOT START(.|\n)*(SIGABRT|a_missing_library)", top(path))


@pytest.mark.slow
def test_a_simulator_that_takes_over_does_not_pass_for_the_engine(path, tmp_path):
    (device := tmp_path / "device").touch()
    assert run(path, *LEAKY, engine=device, fault="unplugged").exit_code == 1
    assert "INCOMPLETE" in top(path) and "changed from native to simulator" in top(path)


@pytest.mark.slow
def test_a_crash_is_reported_with_a_reproducer_that_crashes(path, installed_toy):  # noqa: F811
    assert run(path, *LEAKY, backend="toy:fault=segfault").exit_code == 1
    assert "in misbehave" in path.read_text() and "site packag" not in path.read_text()
    (script,) = scripts(path.read_text())
    environment = os.environ | {"PYTHONPATH": str(installed_toy)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -11


@pytest.mark.parametrize(
    ("signal", "status", "said"),
    [
        ("SIGINT", 130, "testing view.LeakyRelu: Ctrl-C"),
        pytest.param("SIGKILL", -9, "The run had reached", marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_run_leaves_a_report(path, installed_toy, signal, status, said):  # noqa: F811
    command = ["conform", f"toy:fault={signal}", *LEAKY, "--report", path]
    environment = os.environ | {"PYTHONPATH": str(installed_toy)}
    # A background job inherits an ignored SIGINT.
    done = subprocess.run(
        [sys.executable, "-m", "offramp", *command],
        env=environment,
        preexec_fn=lambda: signals.signal(signals.SIGINT, signals.SIG_DFL),
    )
    assert done.returncode == status
    assert "INCOMPLETE: 1 of 2 operators" in top(path) and said in top(path)


@pytest.mark.parametrize(
    ("name", "contents", "args", "message"),
    [
        ("notes.md", "My notes", [], "not a hardware report"),
        ("notes.md", "# Operators\n", [], "is an operator table"),
        ("report.json", None, [], "End its name in .md"),
        ("missing/report.md", None, [], "there is no folder"),
        ("report.md", None, ["host"], "takes one backend"),
        ("report.md", "# Offramp hardware report: toy\n", ["--op", "view.Convv"], "did you mean"),
        ("report.md", "# Offramp hardware report: toy\n", ["--timeout", "0"], "must be above 0"),
    ],
)
def test_a_bad_argument_fails_first_and_changes_no_file(tmp_path, name, contents, args, message):
    path = tmp_path / name
    if contents:
        path.write_text(contents)
    result = run(path, *args)
    assert result.exit_code != 0 and message in result.stderr
    assert (path.read_text() if path.exists() else None) == contents


def record_of(results, **fields):
    by_operator = {}
    for result in results:
        by_operator.setdefault(result.operator, []).append(result)
    return Record(
        backend="toy",
        facts={},
        backend_with_options=offramp.backend("toy"),
        operators=list(by_operator),
        results=by_operator,
        **{"engine": "native", **fields},
    )


def result(operator, outcome, detail, reproducer=""):
    fields = {"outcome": outcome, "detail": detail, "reproducer": reproducer}
    return Result(backend="toy", operator=operator, sample="0", call=detail, **fields)


def test_an_engines_text_stays_text():
    results = [result("add", outcome, HOSTILE) for outcome in ("wrong", "crashed", "refused")]
    texts = dict.fromkeys(("reason", "start_error", "unfinished"), HOSTILE)
    record = record_of(results, engine="simulator", plugin_facts={HOSTILE: HOSTILE}, **texts)
    record.settings = {"Options": {"name": HOSTILE}}
    page = MarkdownIt().enable("table").render(markdown(record).encode().decode())
    outside_code = re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL)
    assert page.count("<h1>") == 1 and page.count("</details>") == page.count("<details>") == 2
    assert not re.search("<img|<a |@octocat|\x1b", outside_code)


@pytest.mark.parametrize("script", ["x = 1\n" * 800, "x = 1\n" * 9000], ids=["long", "too long"])
def test_many_failures_fit_in_an_issue(script):
    results = [result(f"op{n}", "wrong", "\N{SNOWMAN}" * 9000, script) for n in range(700)]
    text = markdown(record_of(results, plugin_facts={str(n): "x" * 999 for n in range(999)}))
    assert len(text.encode()) < 65536 and "There is no room for the failures of" in text
    assert len(scripts(text)) == text.count("\n### ") >= 5


def test_equal_crashes_are_one_failure():
    results = [result(f"op{n}", "crashed", f"error at 0x{n}f in node {n}") for n in range(30)]
    text = markdown(record_of(results))
    assert len(scripts(text)) == 1 and "29 more samples failed" in text


def test_a_backend_that_refuses_everything_has_not_passed():
    text = markdown(record_of([result("add", "refused", "aten.add: the compiler is missing")]))
    assert "NOT TESTED" in text and "REAL" not in text and "the compiler is missing" in text


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("no /home/Ada L/venv/lib/site-packages/toy/a.so", "no toy/a.so"),
        ("HOME is /home/Ada L.", "HOME is ~."),
        ("in '/opt/Secret Project/libtoy.so'", "in 'libtoy.so'"),
        ("ada on adas-mac.local, adas-mac", "[hidden] on [hidden], [hidden]"),
        ("/tmp/pytest-of-ada failed in the adapter", "pytest-of-[hidden] failed in the adapter"),
        ("key hf_abc123def456ghi", "key [hidden]"),
        ("cut at hf_abc123d", "cut at [hidden]"),
        ("https://me:pw@example.org/x", "https://[hidden]@example.org/x"),
        ("Serial Number: C02XK1, serial R58M12", "Serial Number: [hidden] serial [hidden]"),
        ("GPU 123e4567-e89b-12d3-a456-426614174000", "GPU [hidden]"),
        ("SDK 2.37.0.250724, serializer: failed", "SDK 2.37.0.250724, serializer: failed"),
    ],
)
def test_what_is_private_is_removed(text, public, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada L")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("ACME_TOKEN", "hf_abc123def456ghi")
    monkeypatch.setattr("platform.node", lambda: "adas-mac.local")
    assert scrub(text) == public
