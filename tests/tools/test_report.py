"""The HTML report, in a real browser."""

import dataclasses
import html
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import fake_programs
import offramp
from offramp._format import container
from offramp._ir.summary import Crossing, Partition, PlanNode, QuantizationReport, Refusal, Summary
from offramp._tools.report.page import framed
from offramp._tools.report.profile import Profile, Span
from offramp.sdk import OpTime

BROWSER = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
    "--window-size=1280,900",
]
# Comes first in each page, for the scripts that use it.
PRELUDE = """<script>
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((item) => item.textContent);
const click = (selector, text) =>
  all(selector).find((item) => item.textContent.includes(text)).click();
const search = (text) =>
  Object.assign(all("#search")[0], { value: text }).dispatchEvent(new Event("input"));
const focused = () => document.activeElement;
// As a keyboard user would.
const press = (item) => (item.focus(), item.click(), focused());
const key = (key) => focused().dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const box = (item) => item.getBoundingClientRect();
const block = (index) => all(".block").find((item) => item.textContent.includes(`#${index} `));
const listed = () =>
  all("#ranking li").map((row) => [...row.children].slice(0, 3).map((item) => item.textContent));
</script>"""
HOLDER = """<!doctype html><meta charset="utf-8"><pre id="results">{}</pre><script>
const results = {};
addEventListener("message", ({ data }) => {
  results[data.name] = data;
  document.getElementById("results").textContent = JSON.stringify(results);
});
</script>"""
MARKUP = "</script><script>errors.push('ran')</script><img src=x onerror=\"errors.push(1)\"><!--"
NAMES = [MARKUP, "\"'&amp; {style} ${x} \\u003c é \u2028", "__proto__", "constructor"]

LONG = "long_name_" * 30
WIDTHS = (320, 390, 720)
# Opens all that can be opened, then looks for what sticks out.
OVERFLOW = """
all("details").forEach((item) => { item.open = true; item.dispatchEvent(new Event("toggle")); });
all(".block").at(-1).click();
all("#ranking button")[0].click();
const page = document.documentElement, narrow = innerWidth < 700;
const out = (item) => box(item).left < 0 || box(item).right > page.clientWidth;
return {
  width: innerWidth, excess: page.scrollWidth - page.clientWidth,
  reasons: all("td.why").filter((item) => box(item).width > 100).length,
  outside: all(`td, #legend *, #detail *, .cell, #ranking * ${narrow ? ", #flow *" : ""}`)
    .filter((item) => item.getClientRects().length && out(item)).length,
};"""
# Opens each cell that stands for several, until it has seen every operator.
EXPLORE = """
let thinnest = Infinity, gaps = 0;
const leaves = new Set(), opened = new Set();
(function explore(module) {
  zoom(module);
  const cells = all(".cell");
  for (const cell of cells) thinnest = Math.min(thinnest, box(cell).width);
  const second = cells.filter((cell) => cell.offsetTop === 24);
  gaps += Math.abs(sum(second, (cell) => box(cell).width) - box(cells[0]).width) > 2;
  for (const { key } of cells.slice(1)) {
    if (key.node) leaves.add(key.node.name);
    else if (key.merged && key.nodes.some(({ name }) => !leaves.has(name))) explore(key);
  }
})(root);
return { thinnest, gaps, leaves: leaves.size };"""
FRAMES = """
const path = (item) => {
  const group = item.parentNode.closest("[role=group]");
  return group ? [...path(group), group.ariaLabel] : [];
};
const paths = all(".block").map((item) => [item.lastChild.textContent, path(item).join(" > ")]);
const [yes, no] = all(".choice")[0].querySelectorAll(":scope > .body");
const inside = (a, b) =>
  a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
block(2).click();
return {
  paths, alternatives: box(yes).left === box(no).left && box(yes).bottom <= box(no).top,
  loops: all(".loop")
    .map((item) => item.querySelector(":scope > .back, :scope > svg .back") && item.ariaLabel),
  contained: all(".frame .block, .frame .frame")
    .every((item) => inside(box(item), box(item.closest(".body")))),
  idle: texts(".block.idle small"), detail: texts("#detail p, #detail li"),
};"""


def chain(count, **changes):
    """One-node partitions, each costlier than the last. Every other node is refused."""
    partitions, refusals = [], []
    for i in range(count):
        node = PlanNode(f"n{i}", "aten.sin.default", f"layers.{i}", f"net.py:{i}", 9 + i, "")
        node = dataclasses.replace(node, **{key: names[i] for key, names in changes.items()})
        taken, given = (Crossing(j, f"float32[{j}]", 4000) for j in (i, i + 1))
        partitions.append(Partition("torch" if i % 2 else "xnnpack", (node,), (taken,), (given,)))
        refusals += [Refusal(node, "xnnpack", f"reason {i}.")] * (i % 2)
    return Summary(tuple(partitions), tuple(refusals))


def odd_names():
    plan = chain(4, module=NAMES, source=NAMES, name=NAMES)
    nodes = [partition.nodes[0] for partition in plan.partitions]
    first = dataclasses.replace(plan.partitions[0], backend=MARKUP, notes=(MARKUP,))
    return Summary(
        (first, *plan.partitions[1:]),
        tuple(Refusal(node, node.name, node.name) for node in nodes),
        QuantizationReport(MARKUP, 3, (MARKUP,), math.inf, 0.02),
    )


def long_names():
    plan = chain(6, module=[f"{LONG}.{i}{LONG}" for i in range(6)], source=[LONG] * 6)
    parts = [
        dataclasses.replace(part, backend=LONG, notes=(LONG,), inputs=(Crossing(99, LONG, 4),))
        if i % 2
        else part
        for i, part in enumerate(plan.partitions)
    ]
    node = PlanNode(LONG, f"aten.{LONG}.default", "", "", 1, "")
    refusals = [Refusal(n, LONG, LONG) for n in (node, *(r.node for r in plan.refusals))]
    return Summary(
        (*parts, Partition("torch", (node,), (), ())),
        tuple(refusals),
        QuantizationReport(LONG, 3, (LONG,), 0.1, 0.2),
    )


def repeated(count):
    """One line of the model, refused for one reason in every other partition."""
    plan = chain(count, source=["net.py:7"] * count)
    refusals = tuple(Refusal(r.node, "xnnpack", "too wide") for r in plan.refusals)
    return Summary(plan.partitions, refusals)


def skewed():
    """Costs from nothing to a billion, in 300 siblings and in a deep tree."""
    modules = [f"wide.{i}" for i in range(300)] + [f"deep{'.in' * i}" for i in range(12)]
    nodes = [
        PlanNode(f"n{i}", "aten.sin.default", module, "", 10 ** (i % 10) - 1, "")
        for i, module in enumerate(modules)
    ]
    return Summary((Partition("xnnpack", tuple(nodes), (), ()),), ())


def uneven_profile():
    """Operators that exceed their partition, fall short of it, serve no node, or are missing."""
    summary = chain(4)
    spans = [Span(i, 0.01 * i, seconds) for i, seconds in enumerate([2e-3, 9e-3, 3e-3, 4e-3])]
    reported = [
        (0, [OpTime(type="sin", origin="n0", seconds=8e-3)]),
        (1, [OpTime(type="sin", origin="n1", seconds=1e-3)]),
        (2, [OpTime(type="sin", origin="n2", seconds=2.5e-3)]),
        (2, [OpTime(type="transpose", origin="", seconds=4e-4)]),
    ]
    return offramp.Plan(summary), Profile(summary, 0.04, spans, reported)


@pytest.fixture(scope="module")
def branching(tmp_path_factory):
    """The plans of a model with nested control flow, and a profile of its saved program."""
    loops = torch._higher_order_ops

    class Net(nn.Module):
        def forward(self, x):
            def row(r):
                return torch.cond(r.sum() > 0, torch.sin, torch.clone, (r,))

            x = x.exp()
            y = torch.cond(
                x.sum() > 0, lambda v: v.abs().lgamma(), lambda v: loops.map(row, v), (x,)
            )
            start = (torch.tensor(0), y)
            return loops.while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, v.tanh()), start)[1]

    x, path = torch.rand(4, 8), tmp_path_factory.mktemp("saved") / "net.offramp"
    plan = offramp.partition(Net().eval(), (x,), backends=["xnnpack"], exclude_ops=["lgamma"])
    plan.lower().save(path)
    loaded = offramp.load(path)
    return plan, loaded.plan, loaded.profile(x)


@pytest.fixture(scope="module")
def masked():
    class Net(nn.Module):
        def forward(self, x, lengths):
            return torch.where(lengths + 1 > 2, x.relu(), x)

    args = torch.rand(3), torch.arange(3)
    return offramp.partition(Net().eval(), args, backends=["xnnpack"])


@pytest.fixture(scope="module")
def lowered():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(100, 300), nn.GELU())
            self.head = nn.Linear(300, 10)

        def forward(self, x):
            return self.head(torch.lgamma(self.body(x)))

    x = torch.rand(10, 100)
    program = offramp.lower(Net().eval(), (x,), backends=["xnnpack"], exclude_ops=["lgamma"])
    return program.plan, program.profile(x)


@pytest.fixture(scope="module")
def methods():
    layers = {"encode": nn.Linear(8, 8), "decode": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))}
    x, rows = (torch.rand(3, 8),), ({0: torch.export.Dim("rows")},)
    program = offramp.lower(
        nn.ModuleDict(layers).eval(),
        methods={"encode": offramp.Example(x, dynamic_shapes=rows), "decode": offramp.Example(x)},
        backends=["xnnpack"],
        sizes={"rows": [4]},
        place={"decode.1": "torch"},
    )
    return program.plan.to_html(profile=program.methods["decode"].profile(*x))


@pytest.fixture(scope="module")
def seen(lowered, branching, masked, methods, tmp_path_factory):
    """What a script finds in each page. They share one browser, as plans share a notebook."""
    if BROWSER is None:
        pytest.skip("needs Chromium on PATH")
    plan, profile = lowered
    uneven, uneven_times = uneven_profile()
    flow = branching[1].to_html(profile=branching[2])
    pages = {
        "model": (
            plan.to_html(),
            """const found = { sizes: texts("#flow text") };
            found.blocks = all(".block").map((item) => item.innerText.replace("\\n", " | "));
            found.rows = texts("#rows tr");
            const cell = (name) => all(".cell").find((item) => item.ariaLabel === name);
            found.ratio = cell("body").offsetWidth / cell("head").offsetWidth;
            found.colours = all(".block").map((item) => getComputedStyle(item).borderColor);
            click("#rows button", "#1");
            found.detail = texts("#detail li");
            cell("head").click();
            return { ...found, zoomed: all(".cell").map((item) => item.ariaLabel) };""",
        ),
        "timed": (
            plan.to_html(profile=profile),
            """const before = texts("#legend, #columns, #totals").join();
            const ranked = listed();
            click("#measures button", "nodes");
            return { before, ranked, after: texts("#legend b") };""",
        ),
        "methods": (
            methods,
            """const found = { timed: texts("#variants small"), idle: texts(".block.idle b") };
            click("#measures button", "nodes");
            click("#variants button", "decode");
            found.edges = all("#flow path").length;
            return { ...found, rows: texts("#variants > *"), headings: texts("#flow h3"),
            blocks: texts(".block b"), detail: texts("#detail p")[0], why: texts("td.why") };""",
        ),
        "large": (
            offramp.Plan(chain(600)).to_html(),
            """const found = { blocks: all(".block").length, first: texts("#rows tr") };
            search("REASON 77. sin");
            found.searched = texts("#rows tr, #refusal-count");
            click("#rows button", "#77");
            const box = all(".block")[77].getBoundingClientRect();
            found.revealed = box.left > 0 && box.right < innerWidth;
            return { ...found, overflows: document.documentElement.scrollWidth > innerWidth };""",
        ),
        "odd": (
            offramp.Plan(odd_names()).to_html(),
            """return { sources: texts("#rows code"), notes: texts("#detail p"),
            cells: all(".cell").map((item) => item.ariaLabel), images: all("img").length,
            quantization: texts("#quantization")[0] };""",
        ),
        "empty": (offramp.Plan(Summary((), ())).to_html(), 'return { totals: texts("#totals") };'),
        "uneven": (
            uneven.to_html(profile=uneven_times),
            """return { ranked: listed(), cells: texts(".cell"), blocks: texts(".block b"),
            hint: texts("#modules-hint")[0] };""",
        ),
        "repeated": (
            offramp.Plan(repeated(60)).to_html(),
            """const row = () => texts("#rows .op")[0];
            const before = row();
            const next = press(all("#rows .op button").at(-1)).textContent, whole = row();
            search("layers.17");
            return { before, next, whole, narrowed: row() };""",
        ),
        "host": (
            masked.to_html(),
            """block(0).click();
            return { rows: texts("#rows tr"), rest: texts("#legend, #detail") };""",
        ),
        "keys": (
            offramp.Plan(chain(100)).to_html(),
            """const found = {}, about = (item) => item.ariaLabel ?? item.textContent;
            block(1).click();
            const stops = all("button, input, summary").filter((item) => item.tabIndex >= 0);
            found.tabs = stops.indexOf(all("#search")[0]) + 1;
            found.sorted = about(press(all("#columns button")[1]));
            found.jumped = about(press(all("#rows button")[0]));
            key("ArrowLeft");
            found.moved = about(focused());
            redraw();
            found.redrawn = about(focused());
            key("Escape");
            found.back = about(focused());
            found.followed = about(press(all("#detail button")[0]));
            found.measured = about(press(all("#measures button")[1]));
            const cell = all(".cell")[1];
            found.zoomed = [about(cell), about(press(cell))];
            found.out = about(press(all("#crumbs button")[0]));
            found.ranked = about(press(all("#ranking button")[2]));
            found.modules = about(press(all("#ranking-more button")[0]));
            found.rows = press(all("#rows .more button")[0]).closest("tr").sectionRowIndex;
            key("/");
            return { ...found, slash: focused().id };""",
        ),
    }
    words = """const missed = [];
    let tried = 0;
    for (const row of all("#rows tr").map((item) => item.innerText)) {
      const reason = all("#rows tr").find((item) => item.innerText === row).cells[3].textContent;
      for (const query of [...row.split(/\\s+/), row.replaceAll("\\n", " ")]) {
        search(query);
        tried++;
        if (!texts("td.why").includes(reason)) missed.push(query);
      }
      search("");
    }
    search("absent");
    return { missed, tried, absent: texts("#rows tr") };"""
    samples = {
        "model": plan.to_html(profile=profile),
        "repeated": offramp.Plan(repeated(60)).to_html(),
        "flow": flow,
        "long": offramp.Plan(long_names()).to_html(),
        "methods": methods,
    }
    for width in WIDTHS:
        pages |= {f"{name} {width}": (page, OVERFLOW) for name, page in samples.items()}
    for width in (320, 1200):
        pages |= {f"words {name} {width}": (samples[name], words) for name in list(samples)[:3]}
        pages[f"frames {width}"] = flow, FRAMES
        pages[f"cells {width}"] = offramp.Plan(skewed()).to_html(), EXPLORE
    frames = []
    for name, (page, script) in pages.items():
        probe = f"""<script>addEventListener("load", () => {{
          let found;
          try {{ found = (() => {{ {script} }})(); }} catch (error) {{ errors.push(error.stack); }}
          parent.postMessage({{ name: "{name}", errors, ...found }}, "*");
        }});</script>"""
        frame = framed(page.replace("<body>", f"<body>{PRELUDE}{probe}", 1))
        width = name.split()[-1]
        frames.append(frame.replace('"width:100%', f'"width:{width}px') if " " in name else frame)
    folder = tmp_path_factory.mktemp("browser")
    (folder / "page.html").write_text(HOLDER + "\n".join(frames), encoding="utf-8")
    command = [BROWSER, *FLAGS, f"--user-data-dir={folder}/data", (folder / "page.html").as_uri()]
    # Frames then share the holder's process, and answer before its DOM is printed.
    command += ["--disable-features=IsolateSandboxedIframes", "--virtual-time-budget=5000"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    results = json.loads(html.unescape(re.search('<pre id="results">(.*?)</pre>', dom)[1]))
    assert {name: found["errors"] for name, found in results.items()} == {
        name: [] for name in pages
    }
    return results


def test_partitions_and_what_crosses_between_them(seen):
    model = seen["model"]
    assert [re.search("#.*", text)[0] for text in model["blocks"]] == [
        "#0 xnnpack | linear, gelu",
        "#1 torch | lgamma",
        "#2 xnnpack | linear",
    ]
    assert model["colours"][0] == model["colours"][2] != model["colours"][1]
    assert model["sizes"] == ["4 kB", "12 kB", "12 kB", "400 B"]
    assert model["detail"][1:] == [
        "xnnpack: excluded by exclude_ops 1 node",
        "float32[10, 300] 12 kB from #0 xnnpack",
        "float32[10, 300] 12 kB to #2 xnnpack",
    ]


def test_modules_are_sized_by_compute_and_zoom(seen):
    assert seen["model"]["ratio"] == pytest.approx(10, rel=0.03)
    assert seen["model"]["zoomed"] == ["head", "linear"]


def test_a_refusal_has_its_reason_file_and_line(seen):
    (row,) = seen["model"]["rows"]
    assert "xnnpack refused: excluded by exclude_ops" in row
    assert re.search(r"test_report\.py:\d+$", row)
    assert "24 kB" in row


def test_each_variant_has_its_shares_its_diagram_and_its_own_times(seen):
    page = seen["methods"]
    assert page["headings"] == ["encode[rows=4]", "encode", "decode"]
    assert page["rows"][2] == "decodexnnpack 50.0% · torch 50.0% · 2 nodes"
    assert page["blocks"] == ["100.0%", "100.0%", "50.0%", "50.0%"]
    assert page["edges"] == 2 + 2 + 3
    assert "partition 2 of decode" in page["detail"]
    assert page["why"] == ["xnnpack was not asked: placed on torch by place="]
    assert page["timed"][:2] == ["not in this profile"] * 2
    assert "torch" in page["timed"][2]
    assert len(page["idle"]) == 2
    assert [seen[f"methods {width}"]["outside"] for width in WIDTHS] == [0] * len(WIDTHS)


def test_a_profile_sizes_by_time(seen):
    assert all(
        words in seen["timed"]["before"] for words in ("of the time", "Share of time", "a call")
    )
    assert seen["timed"]["after"] == ["75.0%", "25.0%"]


def printed_modules(profile):
    table = str(profile).partition("Modules, slowest first:")[2].partition("Operators,")[0]
    rows = re.findall(r"(\S+ \w+) +(\S+%)  (.*)", table.replace(" us ", " µs "))
    return [[name, time, share] for time, share, name in rows]


def test_every_view_of_a_profile_gives_a_module_the_same_time(seen, lowered):
    _, profile = uneven_profile()
    wanted = {"layers.3": 4e-3, "layers.2": 2.5e-3, "layers.0": 2e-3, "layers.1": 1e-3, "": 4e-4}
    assert list(profile.modules) == list(wanted)
    assert profile.modules == profile.to_dict()["modules"] == pytest.approx(wanted)
    events = json.loads(profile.to_trace())["traceEvents"]
    traced = {e["args"]["module"]: e["dur"] / 1e6 for e in events if "module" in e["args"]}
    assert traced == pytest.approx(wanted)

    page = seen["uneven"]
    assert page["ranked"] == printed_modules(profile)
    assert page["ranked"][0] == ["layers.3", "4.00 ms", "40.4%"]
    assert "3 · 40.4%" in page["cells"]
    assert page["blocks"] == ["5.0%", "22.5%", "7.5%", "10.0%"]
    assert "9.00 ms  22.5%  1 torch" in str(profile)
    assert "No operator times from torch" in page["hint"]
    assert [row[:2] for row in seen["timed"]["ranked"]] == [
        row[:2] for row in printed_modules(lowered[1])
    ]


@pytest.mark.parametrize("name", ["model", "repeated", "flow", "long"])
@pytest.mark.parametrize("width", WIDTHS)
def test_no_page_scrolls_sideways(seen, name, width):
    found = seen[f"{name} {width}"]
    assert (found["width"], found["excess"], found["outside"]) == (width, 0, 0)
    assert found["reasons"] > 0


def test_a_row_names_all_its_partitions(seen):
    row = seen["repeated"]
    assert row["before"].startswith("sin ×30 in 30 torch partitions #1 #3 ")  # noqa: RUF001
    assert row["before"].endswith("#47 6 more")
    assert row["next"] == "#49"
    assert re.findall(r"#(\d+)", row["whole"]) == [str(i) for i in range(1, 60, 2)]
    assert row["narrowed"] == "sin in #17 torch"


def test_the_text_does_not_put_a_group_in_one_place():
    plan = repeated(6)
    noted = [dataclasses.replace(part, notes=("a note",)) for part in plan.partitions[:2]]
    text = str(offramp.Plan(Summary((*noted, *plan.partitions[2:]), plan.refusals)))
    assert "sin x3 in 3 modules, such as layers.5\n    net.py:7" in text
    assert "partitions 0, 1: a note" in text


@pytest.mark.parametrize("width", [320, 1200])
def test_no_cell_vanishes(seen, width):
    found = seen[f"cells {width}"]
    assert found["thinnest"] >= 7
    assert (found["leaves"], found["gaps"]) == (312, 0)


def test_host_nodes_are_explained(seen, masked):
    on_host = [n.name for part in masked.partitions if part.backend == "host" for n in part.nodes]
    assert on_host == ["add", "gt"] == [entry["node"]["name"] for entry in masked.to_dict()["host"]]
    legend, detail = seen["host"]["rest"]
    assert "NumPy kernels" in legend and "NumPy kernels" in str(masked)
    assert len(seen["host"]["rows"]) == 2
    assert all("masks, indices and sizes" in text for text in (*seen["host"]["rows"], detail))


def test_each_host_node_gets_the_reason_that_is_true_of_it():
    whole, piece, refused = (PlanNode(name, "aten.any.dim", "", "", 1, "") for name in "aab")
    host, engine = Partition("host", (piece, refused), (), ()), Partition("qnn", (whole,), (), ())

    def reasons(*fields):
        entries = offramp.Plan(Summary(*fields)).to_dict()["host"]
        return {entry["node"]["name"]: entry["reason"] for entry in entries}

    assert reasons((host, engine), (Refusal(refused, "qnn", "no"),)) == {
        "a": "it prepares a mask or an index for a node that runs on qnn"
    }
    assert reasons((host,), ())["b"].startswith("no engine is in this plan")


@pytest.mark.parametrize("width", [320, 1200])
def test_branches_are_alternatives_and_loops_are_loops(seen, width):
    found = seen[f"frames {width}"]
    assert [(ops.rpartition(" · ")[2], path) for ops, path in found["paths"]][1:] == [
        ("abs", "cond > if true"),
        ("lgamma", "cond > if true"),
        ("sum, gt", "cond > if false > map > body"),
        ("sin", "cond > if false > map > body > cond > if true"),
        ("lt", "while_loop > condition"),
        ("add", "while_loop > body"),
        ("tanh", "while_loop > body"),
    ]
    assert found["paths"][-1][0] == "3 calls · tanh"
    assert found["alternatives"] and found["contained"]
    assert found["loops"] == ["map", "while_loop"]
    assert found["idle"] == ["sum, gt", "sin"]
    assert found["detail"][0].endswith("inside cond if true")
    assert found["detail"][-1] == "float32[4, 8] 128 B to the cond"


def test_a_saved_program_has_the_control_flow_of_its_plan(branching):
    plan, loaded, _ = branching
    assert loaded.to_dict() == plan.to_dict()
    first, cond, loop = plan.to_dict()["flow"]["steps"]
    assert (first, cond["kind"], loop["kind"]) == (0, "cond", "while_loop")
    assert {c["id"] for c in cond["inputs"]} == {c.id for c in plan.partitions[0].outputs}
    assert loop["inputs"] == cond["outputs"]
    assert "[cond if false > map body > cond if true] sin" in str(loaded)


@pytest.mark.parametrize("name", ["model", "repeated", "flow"])
@pytest.mark.parametrize("width", [320, 1200])
def test_search_finds_every_word_that_a_row_shows(seen, name, width):
    found = seen[f"words {name} {width}"]
    assert found["tried"] > 10
    assert found["missed"] == found["absent"] == []


def test_the_keyboard_reaches_the_search_and_keeps_its_place(seen):
    found = seen["keys"]
    assert found["tabs"] <= 6
    assert found["slash"] == "search"
    assert (found["sorted"], found["measured"]) == ("Crossing", "nodes")
    assert "#99 torch" in found["jumped"]
    assert "#98 xnnpack" in found["moved"] and found["redrawn"] == found["moved"]
    assert found["back"] == "#99 torch"
    assert "#98 xnnpack" in found["followed"]
    assert found["zoomed"][0] == found["zoomed"][1]
    assert (found["out"], found["ranked"], found["modules"]) == ("layers", "2", "layers.8")
    assert found["rows"] == 25


@pytest.mark.parametrize(
    "source",
    [
        "/home/secret/net.py:3: y = f(x[1:2], 'a:4: b')  # secret",
        "C:\\Users\\secret\\net.py:3: secret()",
        "../secret/net.py:3: secret",
        "/home/secret/net.py:3",
        "net.py:3: secret",
    ],
)
def test_an_old_file_gives_away_no_path_or_source_text(source, tmp_path):
    def as_released(table):
        summary = table.summary
        name = summary.nodes[0].name
        nodes = [node._replace(source=source) for node in summary.nodes]
        note = f"at node {name} ({source}), a value exceeds 65504"
        parts = [
            part._replace(notes=(note, "built in /home/secret/tmp")) for part in summary.partitions
        ]
        refusals = [r._replace(reason="no /opt/secret/lib.so") for r in summary.refusals]
        changes = {"nodes": tuple(nodes), "partitions": tuple(parts), "refusals": tuple(refusals)}
        return table._replace(summary=summary._replace(**changes))

    old, new = tmp_path / "old.offramp", tmp_path / "new.offramp"
    shutil.copy(Path(__file__).parents[1].joinpath("golden") / "v1-xnnpack.offramp", old)
    fake_programs.edit(old, as_released)
    assert b"secret" in old.read_bytes()
    program = offramp.load(old)
    program.save(new)
    plan = offramp.Plan(container.read(old).executables[0].summary)
    assert {node.source for part in plan.partitions for node in part.nodes} == {"net.py:3"}
    assert plan.partitions[0].notes[0].endswith("(net.py:3), a value exceeds 65504")
    assert plan.refusals[0].reason == "no lib.so"
    assert "secret" not in f"{program.plan} {program.plan.to_html()}"
    assert b"secret" not in new.read_bytes()


def test_hundreds_of_partitions_are_ranked_searched_and_reached(seen):
    large = seen["large"]
    assert large["blocks"] == 600
    *rows, more = large["first"]
    assert [int(re.search(r"reason (\d+)", row)[1]) for row in rows] == list(range(599, 549, -2))
    assert more == "275 more rows"
    count, *rows = large["searched"]
    assert count.startswith("6 of 300 refusals")
    assert [int(re.search(r"reason (\d+)", row)[1]) for row in rows] == list(range(577, 0, -100))
    assert large["revealed"]
    assert not large["overflows"]


def test_the_text_names_only_the_packages_that_extend_a_backend():
    plan = offramp.Plan(chain(3, package=["offramp-xnnpack", "offramp", "acme-ops"]))
    claims = [line for line in str(plan).splitlines() if "claimed by" in line]
    assert claims == ["  on xnnpack, claimed by acme-ops: sin"]


def test_names_and_source_lines_stay_text(seen):
    odd = seen["odd"]
    assert odd["sources"] == NAMES[::-1]
    assert set(NAMES[1:]) <= set(odd["cells"])
    assert odd["quantization"].startswith(f"Quantized to {MARKUP}: 3 layers, error inf")
    assert MARKUP in odd["notes"]
    assert odd["images"] == 0


def test_an_empty_plan_has_a_page(seen):
    assert seen["empty"]["totals"][0].startswith("0 nodes · 0 partitions")


def test_the_page_is_one_file_and_a_notebook_gets_it_in_a_frame(lowered, tmp_path):
    plan, profile = lowered
    page = plan.to_html(tmp_path / "rapport é.html")
    assert (tmp_path / "rapport é.html").read_text("utf-8") == page
    assert "default-src 'none'" in page
    assert not re.search(r"\b(src|href)=|url\(|@import", page)
    frame = re.fullmatch(
        r'<iframe [^>]*sandbox="allow-scripts" srcdoc="([^"]*)"[^>]*></iframe>', plan._repr_html_()
    )
    assert html.unescape(frame[1]) == page
    with pytest.raises(offramp.OfframpError, match="another plan"):
        offramp.Plan(chain(3)).to_html(profile=profile)
    with pytest.raises(offramp.OfframpError, match=r"program\.profile"):
        plan.to_html(profile=True)
