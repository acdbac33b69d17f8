"""The HTML report, in a real browser."""

import dataclasses
import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import offramp
from offramp._ir.summary import Crossing, Partition, PlanNode, QuantizationReport, Refusal, Summary
from offramp._report.page import framed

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


def chain(count, **changes):
    """One-node partitions, each costlier than the last. Every other node is refused."""
    partitions, refusals = [], []
    for i in range(count):
        node = PlanNode(f"n{i}", "aten.sin.default", f"layers.{i}", f"net.py:{i}: f(x)", 9 + i, "")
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
def seen(lowered, tmp_path_factory):
    """What a script finds in each page. They share one browser, as plans share a notebook."""
    if BROWSER is None:
        pytest.skip("needs Chromium on PATH")
    plan, profile = lowered
    pages = {
        "model": (
            plan.to_html(),
            """const found = { blocks: texts(".block"), sizes: texts("#flow text") };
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
            click("#measures button", "nodes");
            return { before, after: texts("#legend b") };""",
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
    }
    frames = []
    for name, (page, script) in pages.items():
        probe = f"""<script>addEventListener("load", () => {{
          let found;
          try {{ found = (() => {{ {script} }})(); }} catch (error) {{ errors.push(error.stack); }}
          parent.postMessage({{ name: "{name}", errors, ...found }}, "*");
        }});</script>"""
        frames.append(framed(page.replace("<body>", f"<body>{PRELUDE}{probe}", 1)))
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
        "#0 linear, gelu",
        "#1 lgamma",
        "#2 linear",
    ]
    assert model["colours"][0] == model["colours"][2] != model["colours"][1]
    assert model["sizes"] == ["4 kB", "12 kB", "12 kB", "400 B"]
    assert model["detail"][1:] == [
        "float32[10, 300] 12 kB from #0 xnnpack",
        "float32[10, 300] 12 kB to #2 xnnpack",
    ]


def test_modules_are_sized_by_compute_and_zoom(seen):
    assert seen["model"]["ratio"] == pytest.approx(10, rel=0.03)
    assert seen["model"]["zoomed"] == ["head", "linear"]


def test_a_refusal_has_its_reason_and_source_line(seen):
    (row,) = seen["model"]["rows"]
    assert "xnnpack excluded by exclude_ops" in row
    assert "return self.head(torch.lgamma(self.body(x)))" in row
    assert "24 kB" in row


def test_a_profile_sizes_by_time(seen):
    assert all(
        words in seen["timed"]["before"] for words in ("of the time", "Share of time", "a call")
    )
    assert seen["timed"]["after"] == ["75.0%", "25.0%"]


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
