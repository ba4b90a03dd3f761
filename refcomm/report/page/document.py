"""Puts the page together: the verdict, the memory, the timeline, the graph and the call sites."""

from __future__ import annotations

import math
from importlib import resources

from refcomm._version import __version__
from refcomm.analysis.finding import Finding
from refcomm.analysis.sources import headline
from refcomm.analysis.timing.lateness import time_run
from refcomm.analysis.timing.profile import Profile, find_profile
from refcomm.analysis.timing.sites import LineTotals, note_lateness
from refcomm.analysis.timing.summary import Summary, summarize
from refcomm.analysis.timing.units import size_text, span_text
from refcomm.analysis.wording import clip
from refcomm.ranks import name_ranks
from refcomm.records.frames import place
from refcomm.records.model import Run
from refcomm.report.page.graph import draw_graph
from refcomm.report.page.markup import Markup, tag
from refcomm.report.page.memory import draw_memory
from refcomm.report.page.scene import Scene
from refcomm.report.page.timeline import draw_timeline

OPENING = "<!doctype html>"
# Should any text get through as markup, the browser still neither runs nor fetches it.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MUCH_WAITING = 0.2
_FINDINGS_SHOWN, _SITES_SHOWN, _SITES_LISTED, _NOTES_SHOWN = 20, 15, 500, 20


def page_text(name: str, run: Run, findings: list[Finding]) -> str:
    timing = time_run(run)
    profile = find_profile(timing, whole_run=not findings)
    summary = Summary(profile) if findings else summarize(profile)
    scene = Scene(timing, findings, summary.stragglers)
    verdicts = [_card("fault", item.kind, item.message.splitlines()) for item in findings[:_FINDINGS_SHOWN]]
    if len(findings) > _FINDINGS_SHOWN:
        verdicts.append(tag("p", f"And {len(findings) - _FINDINGS_SHOWN} more; refcomm analyze --json lists all."))
    verdicts = verdicts or _slowness(summary)
    # A rank that exits in good order frees its memory, which is no part of the run.
    until = profile.end if run.over and not findings else math.inf
    memory = draw_memory(run, _memory_suspects(findings, summary), until)
    notes = [*run.all_notes(), *timing.notes]
    if timing.table.whole_from:
        what = "the timeline, the graph and who came last" if profile.has_totals else "times and bytes"
        notes.append(f"{what} cover the last {span_text(timing.end - timing.start)}, not the whole run")
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} - refcomm report"),
        # Or else a browser asks a server for one.
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup(style)),
    )
    body = tag(
        "main",
        tag("header", tag("h1", name), tag("p", headline(run))),
        tag("section", *verdicts, id="verdict"),
        _section("memory", "Memory", memory) if memory else "",
        _section("timeline", "Timeline", draw_timeline(scene)),
        _section("graph", "Who waits for whom", draw_graph(scene)),
        _section("sites", "Call sites", _sites(scene, profile)),
        _section("notes", "Notes", [tag("ul", *(tag("li", note) for note in notes[:_NOTES_SHOWN]))]) if notes else "",
        tag("footer", f"refcomm {__version__}"),
    )
    return f"{OPENING}\n{tag('html', head, tag('body', body), lang='en')}\n"


def _section(name: str, title: str, parts: list[Markup]) -> Markup:
    return tag("section", tag("h2", title), *parts, id=name, class_="panel")


def _card(tone: str, kind: str, lines: list[str]) -> Markup:
    details = tag("pre", "\n".join(line.removeprefix("  ") for line in lines[1:])) if lines[1:] else ""
    return tag("div", tag("h2", tag("span", kind, class_="badge"), " ", *lines[:1]), details, class_=f"card {tone}")


def _slowness(summary: Summary) -> list[Markup]:
    tone = "slow" if (summary.waiting or 0) >= _MUCH_WAITING or any(c.seconds for c in summary.causes) else "healthy"
    tone = "warning" if tone == "healthy" and summary.causes else tone
    remarks = [summary.remark] * (summary.remark not in ("", summary.headline))
    return [
        _card(tone, tone, [f"No fault found. {summary.headline}", *remarks]),
        *(
            _card("slow", cause.kind.replace("_", " "), [summary.title_of(cause), *summary.details_of(cause)])
            for cause in summary.causes
        ),
    ]


def _memory_suspects(findings: list[Finding], summary: Summary) -> set[int]:
    growing = [cause.ranks for cause in summary.causes if cause.kind == "memory"]
    return {rank for ranks in (*growing, *(finding.culprits for finding in findings)) for rank in ranks}


def _sites(scene: Scene, profile: Profile) -> list[Markup]:
    timing, roles = scene.timing, scene.roles
    note_lateness(timing, profile.sites, profile.site_of_call, scene.awaited)
    sites = [site for site in profile.sites if site.calls]
    sites.sort(key=lambda site: (not site.absent, -site.spent, -site.calls))
    if not sites:
        return [tag("p", "No call is on record.", class_="hint")]
    timed, longest = bool(timing.table.timed.any()), max(site.spent for site in sites)
    titles = ("Line", "Call", "Ranks", "Calls", "Bytes", "Before", "Time", "Waiting", "", "Most often last")

    def table(some: list[LineTotals]) -> Markup:
        head = tag("tr", *(tag("th", title) for title in titles))
        rows = [_site_row(site, timed, longest, roles) for site in some]
        return tag("div", tag("table", tag("thead", head), tag("tbody", *rows)), class_="scroll")

    parts = [table(sites[:_SITES_SHOWN])]
    if rest := sites[_SITES_SHOWN:_SITES_LISTED]:
        title = f"The next {len(rest)} of {len(sites)} call sites"
        parts.append(tag("details", tag("summary", title), table(rest)))
    hint = (
        "Sums over all ranks. Before is the work since the previous call. Time is how long the program was blocked, "
        "and waiting the part before the last rank came. A dash means not on record."
    )
    return [*parts, tag("p", hint, class_="hint")]


def _site_row(site: LineTotals, timed: bool, longest: float, roles: dict[int, str]) -> Markup:
    frame, labels = site.frame, list(site.labels)
    function = tag("small", f" {clip(str(frame['name']), 40)}") if frame.get("name") else ""
    label = tag("small", f" {clip(', '.join(labels[:3]), 60)}{', …' * (len(labels) > 3)}") if labels else ""
    widths = (100 * part / (longest or 1) for part in (site.waited, max(0.0, site.spent - site.waited)))
    bars = [tag("i", class_=kind, style=f"width:{next(widths):.1f}%") for kind in ("wait", "call")]
    last: tuple[str, ...] = ("nobody" if timed and not site.waited else "-",)
    if site.absent:
        role = next((roles[rank] for rank in site.absent if rank in roles), None)
        last = tag("b", clip(name_ranks(site.absent), 30), class_=role), tag("small", " never came")
    elif site.last:
        rank, times, total = site.last
        last = tag("b", f"rank {rank}", class_=roles.get(rank)), tag("small", f" {times:,} of {total:,}")
    return tag(
        "tr",
        tag("td", tag("code", place(frame)), function, title=frame.get("filename")),
        tag("td", site.op, label),
        tag("td", f"{site.ranks:,}"),
        tag("td", f"{site.calls:,}"),
        tag("td", "-" if math.isnan(site.size) else size_text(site.size)),
        tag("td", span_text(site.between) if timed else "-"),
        tag("td", span_text(site.spent) if timed else "-"),
        tag("td", span_text(site.waited) if timed else "-"),
        tag("td", tag("div", *bars, class_="bar")),
        tag("td", *last),
    )
