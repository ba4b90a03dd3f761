"""`refcomm report` and `refcomm export --format perfetto`, on made-up runs."""

import http.server
import random
import subprocess
import sys
import threading
from collections import defaultdict
from functools import partial
from html.parser import HTMLParser

import pytest

from refcomm.cli import main
from refcomm.records import layout
from tests import browser, dumps, generator, jobs
from tests.simulation import new_tracker, simulate
from tests.timed import write_run
from tests.traces import read_trace
from tests.unit.test_stragglers import halo, skewed, subgroups

HOSTILE = "</title></pre></svg><img src=/x onerror=alert(1)><script>\"'&amp;"
COMMANDS = {"report": ["report"], "export": ["export", "--format", "perfetto"]}


class Page(HTMLParser):
    """`texts` has, for each section, the texts by the element that holds them."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.texts, self._section = [], defaultdict(lambda: defaultdict(list)), None
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, attributes := dict(attributes)))
        if name == "section":
            self._section = attributes["id"]

    def handle_data(self, data):
        name, attributes = self.elements[-1] if self.elements else ("", {})
        self.texts[self._section]["name" if attributes.get("class", "").startswith("name") else name].append(data)

    def text(self, section):
        return "\n".join(text for texts in self.texts[section].values() for text in texts)

    def assert_inert(self):
        assert not {name for name, _ in self.elements} & {"script", "img", "iframe", "a", "object"}
        for _, attributes in self.elements:
            assert not any(key.startswith("on") or key == "src" for key in attributes)
            assert attributes.get("href", "data:,") == "data:," and "nan" not in attributes.values()


def report(folder):
    path = folder.parent / "report.html"
    assert main(["report", str(folder), "-o", str(path)]) == 0
    page = Page(path.read_text())
    page.assert_inert()
    return page


def trace(folder):
    path = folder.parent / "trace.json"
    assert main([*COMMANDS["export"], str(folder), "-o", str(path)]) == 0
    return read_trace(path)


def slow_rank(folder, size=8, slow=5, **settings):
    pairs = [[rank, rank + 1] for rank in range(0, size, 2)]
    return write_run(folder, size, lambda rank: subgroups(rank, lambda _: 0.015 * (rank == slow)), pairs, **settings)


def hostile_run(folder):
    def program(rank):
        yield (0.01 * rank,)
        yield ("all_reduce", 0)

    program.__code__ = program.__code__.replace(co_filename=f"/{HOSTILE}/<i>\udc80.py", co_name=HOSTILE[:38])
    write_run(folder, 3, program, host=HOSTILE, label=HOSTILE)
    (folder / "rank-2.rec").unlink()
    tracker = new_tracker(folder, 2, 3, host=HOSTILE)
    tracker.open_group("0", HOSTILE, range(3), 1800.0)
    tracker.note(ending={"how": "raised", "error": f"ValueError: {HOSTILE}\x1b", "where": HOSTILE})
    tracker.writer.close()
    return folder


def test_a_straggler_and_its_victims(tmp_path):
    page = report(slow_rank(tmp_path / "run", clock=skewed, jitter=0.01))
    assert "Straggler: rank 5." in page.text("verdict")
    assert page.texts["timeline"]["name"][:8] == [f"rank {rank}" for rank in range(8)]
    assert "for rank 5" in page.text("timeline")
    assert sorted(page.texts["graph"]["name"]) == ["rank 4", "rank 5 (straggler)", "ranks 0-3,6-7"]
    assert "rank 4 → rank 5" in page.text("graph")
    assert "60 MiB" in page.text("sites") and "rank 5" in page.texts["sites"]["b"]


@pytest.mark.extended
def test_a_hang_of_1024_ranks_folds_into_a_few_rows(tmp_path):
    def program(rank):
        yield (float("inf") if rank == 341 else 0.01,)
        yield ("all_reduce", 1 + rank // 8)
        yield ("all_reduce", 0)

    page = report(write_run(tmp_path / "run", 1024, program, [range(r, r + 8) for r in range(0, 1024, 8)], ring=4))
    folds = ["ranks 0-335,344-1023", "ranks 336-340,342-343", "rank 341"]
    assert page.texts["timeline"]["name"][:3] == folds and len(page.elements) < 400
    assert f"{folds[1]} → rank 341" in page.text("graph") and "rank 341" in page.texts["sites"]["b"]


def test_unlike_ranks_still_fit(tmp_path):
    def program(rank):
        for _ in range(rank // 2):
            yield ("all_reduce", 1 + rank // 2)
        yield (float("inf") if rank % 2 else 0.0,)
        yield ("all_reduce", 1 + rank // 2)

    page = report(write_run(tmp_path / "run", 60, program, [[r, r + 1] for r in range(0, 60, 2)], ring=64))
    assert 2 <= len(page.texts["graph"]["name"]) <= 10 and len(set(page.texts["timeline"]["name"])) <= 20


def test_every_kind_of_fault_with_records_lost_or_damaged(tmp_path):
    for seed in range(20):
        program, folder, draw = generator.generate(seed, 6), tmp_path / str(seed) / "run", random.Random(seed)
        simulate(program, folder, seed)
        page = report(folder)
        assert ("No fault found." in page.text("verdict")) == (program.fault in generator.HEALTHY)
        if program.culprits and program.fault != "mismatch":
            assert f"rank {program.culprits[0]} (culprit)" in page.texts["graph"]["name"], seed
        assert len(trace(folder)[0]) > 0
        (folder / "rank-0.rec").unlink()
        with (folder / "rank-1.rec").open("r+b") as file:
            offset, size = layout.plan_sections(program.ring, program.size)["entries"]
            file.seek(offset + draw.randrange(min(size, 600)))
            file.write(draw.randbytes(24))
        assert "no record of rank 0" in report(folder).text("notes")
        trace(folder)


def test_a_run_without_calls(tmp_path):
    folder = write_run(tmp_path / "run", 2, lambda rank: iter(()))
    assert "No call is on record." in report(folder).text("timeline") and trace(folder) == ([], [])
    assert main(["analyze", str(folder)]) == 0


def test_the_users_text_stays_text(tmp_path):
    page = report(hostile_run(tmp_path / "<b>run"))
    assert f"ValueError: {HOSTILE}\\x1b" in page.text("verdict") and page.texts[None]["h1"] == ["<b>run"]
    assert HOSTILE in page.text("timeline") and "<i>\\udc80.py" in page.text("sites")
    assert {call["args"]["label"] for call in trace(tmp_path / "<b>run")[0]} == {HOSTILE}


def test_dumps(tmp_path):
    ranks = dumps.job()
    for recorder in ranks:
        recorder.message("recv" if recorder.rank % 2 else "send", recorder.rank ^ 1)
        if recorder.rank != 2:
            recorder.collective(state="started")
        recorder.write(tmp_path / "dumps")
    assert "rank 0 → rank 2" in report(tmp_path / "dumps").text("graph")
    assert [(send["pid"], receive["pid"]) for send, receive in trace(tmp_path / "dumps")[1]] == [(0, 1), (2, 3)]
    gloo = jobs.ROOT / "tests" / "samples" / "gloo" / "subgroup_hang"
    assert main(["report", str(gloo), "-o", str(tmp_path / "gloo.html")]) == 0
    assert "do not say when calls ended" in Page((tmp_path / "gloo.html").read_text()).text("notes")


@pytest.mark.parametrize("ring", [2000, 30])
def test_a_trace_links_messages_across_skewed_hosts(tmp_path, ring):
    folder = write_run(tmp_path / "run", 12, lambda r: halo(r, lambda _: 0.01 * (r == 5)), clock=skewed, ring=ring)
    calls, links = trace(folder)
    assert len(calls) == 12 * min(ring, 240) and len(links) == 12 * min(ring // 4, 60) * 2
    for send, receive in links:
        assert (send["name"], receive["name"]) == ("send", "recv")
        assert (send["args"]["peer"], receive["args"]["peer"]) == (receive["pid"], send["pid"])
        assert receive["ts"] + receive["dur"] - send["ts"] < 100_000


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_bad_paths_lose_nothing(tmp_path, capsys, command):
    folder = slow_rank(tmp_path / "run", 2, 1)
    before = (folder / "rank-0.rec").read_bytes()
    (kept := tmp_path / "kept").write_text("mine")
    for source, output, complaint in (
        (tmp_path / "nothing", kept, "no such folder"),
        (folder, folder / "rank-0.rec", "apart from the input"),
        (folder, tmp_path, "got a folder"),
        (folder, kept / "below", "kept"),
    ):
        assert main([*command, str(source), "-o", str(output)]) == 2
        assert complaint in capsys.readouterr().err
    assert (folder / "rank-0.rec").read_bytes() == before and kept.read_text() == "mine"
    for _ in range(2):
        assert main([*command, str(folder), "-o", str(folder / "beside")]) == 0


def test_other_commands_do_not_import_the_page():
    code = "import sys, refcomm.cli.analyze, refcomm.cli.export, refcomm.cli.report; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=jobs.environment(), text=True)
    assert "refcomm.analysis.page" not in modules and "refcomm.analysis.timing" not in modules


# Runs in a page that frames the report, which has no script of its own.
PROBE = """<link rel="icon" href="data:,"><iframe src="report.html" width="1200" height="900"></iframe>
<pre></pre><script>
onload = () => {
  const page = frames[0].document, shown = query => page.querySelector(query).getBoundingClientRect().height > 0;
  const facts = ["#verdict h2", ".view0 svg", ".view1 svg", "#graph .node", "#sites td"].map(shown);
  page.querySelector("label[for=view1]").click();
  facts.push(shown(".view0 svg"), shown(".view1 svg"), page.documentElement.scrollWidth <= 1200);
  facts.push(page.querySelectorAll("img, script").length, frames[0].performance.getEntriesByType("resource").length);
  document.querySelector("pre").textContent = `facts: ${facts}; ${page.querySelector("#verdict").innerText}`;
};</script>"""


@pytest.mark.extended
@pytest.mark.skipif(not browser.chromium(), reason="needs Chromium")
def test_in_a_browser_the_page_shows_and_fetches_nothing(tmp_path):
    report(slow_rank(tmp_path / "run", host=HOSTILE, label=HOSTILE))
    # Without its policy, so that the browser would make any request that the page held.
    text = (tmp_path / "report.html").read_text()
    assert "default-src &#x27;none&#x27;" in text and "://" not in text and "url(" not in text
    (tmp_path / "report.html").write_text(text.replace("Content-Security-Policy", "off"))
    (tmp_path / "probe.html").write_text(PROBE)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            dom = browser.browse(f"http://127.0.0.1:{server.server_port}/probe.html", "--dump-dom")
        finally:
            server.shutdown()
    (seen,) = (text for text in Page(dom).texts[None]["pre"] if text.startswith("facts: "))
    assert seen.startswith("facts: true,true,false,true,true,false,true,true,0,0;")
    assert "Straggler: rank 5." in seen and HOSTILE[:50] in seen
    assert requests == ["/probe.html", "/report.html"]
