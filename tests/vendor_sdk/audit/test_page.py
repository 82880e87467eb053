import base64
import hashlib
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest

from semiopen.vendor_sdk.audit.page.render import render_page
from semiopen.vendor_sdk.audit.results import AuditReport

HOSTILE = "</title></style></svg><script>x</script>\"' onload=x <img src=x> &amp; {{ 7*7 }}"


@dataclass
class Node:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def walk(self):
        yield self
        for child in self.children:
            if isinstance(child, Node):
                yield from child.walk()

    def all(self, selector):
        tag, _, kind = selector.partition(".")
        return [
            node
            for node in self.walk()
            if node.tag == tag and (not kind or kind in node.attributes.get("class", "").split())
        ]

    def section(self, name):
        return next(node for node in self.all("section") if node.attributes["id"] == name)

    def at(self, name):
        return float(self.attributes[name].removesuffix("%"))

    def rows(self):
        cells = (row.all("td") for row in self.all("tr"))
        return [{td.attributes["data-label"]: td.text for td in row} for row in cells if row]

    @property
    def text(self):
        parts = (child if isinstance(child, str) else child.text for child in self.children)
        return " ".join(" ".join(parts).split())


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", {})]

    def handle_starttag(self, tag, attrs):
        node = Node(tag, dict(attrs))
        self.open[-1].children.append(node)
        if tag not in ("meta", "br"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def outcome(**changes):
    return {
        "deployment": "solid",
        "attack": "sem",
        "start": "random",
        "queries": 512_000,
        "query_tokens": 500_000,
        "train_tokens": 1_000_000,
        "ratio": 0.8,
        "interval": [0.7, 0.9],
        "agreement": 0.6,
        "perplexity": 31.5,
        "adr": 0.75,
        "adr_corrected": 0.55,
        "still_rising": False,
    } | changes


def summary(**changes):
    return outcome(seeds=[20]) | changes


def point(tokens, ratio):
    return {"train_tokens": tokens, "query_tokens": 0, "ratio": ratio, "agreement": 0.1, "loss": 4}


def benchmark(**changes):
    scores = {"victim": 0.8, "replica": 0.6, "chance": 0.5, "ratio": 0.75, "corrected": 0.33}
    about = {"name": "piqa", "kind": "choice", "group": "Reasoning", "items": 200}
    return about | scores | {"interval": [0.65, 0.85]} | changes


def run(**changes):
    trials = [{"learning_rate": 0.003, "loss": 3.5}, {"learning_rate": 0.01, "loss": None}]
    return (
        outcome(seed=20, learning_rate=0.003, rates_tried=trials, seconds=101.0)
        | {"benchmarks": [benchmark()], "groups": {"Reasoning": 0.75}}
        | {"curve": [point(0, 0.0), point(400_000, 0.6), point(1_000_000, 0.8)]}
        | changes
    )


def study(**changes):
    return {
        "name": "depth",
        "title": "Recovery by depth",
        "finding": "Deeper is not always better.",
        "columns": ["Layers", "Ratio"],
        "rows": [[0, 1.0], [10, 0.6], [4, 0.2]],
        "x": "Layers",
        "y": ["Ratio"],
    } | changes


def report(name="solid", **changes):
    victim = {"parameters": 134_515_008, "layers": 30, "accuracy": 0.42, "perplexity": 21.3}
    sealed = {"sealed_parameters": 3_540_096, "sealed_share": 0.026, "known_layers": [0]}
    fields = {
        "semiopen_version": "0.1.0",
        "created": 1_800_000_000,
        "verdict": ["SEM rebuilt 80% of the model.", "That is over the limit."],
        "caveats": ["No donor was tried."],
        "victim": victim | {"source": {"name": name, "revision": name}, "held_out_tokens": 8000},
        "method": {"Query text": "valid.txt"},
        "max_recovery": 0.4,
        "deployments": [sealed | {"name": name, "description": name}],
        "summaries": [summary()],
        "runs": [run()],
    }
    return AuditReport.model_validate(fields | changes)


def page(**changes):
    parser = Parser()
    parser.feed(render_page(report(**changes)).encode().decode())
    [root] = parser.open
    for svg in root.all("svg"):
        for node in svg.walk():
            for value in node.attributes.values():
                if re.fullmatch(r"\S+%", value) and node is not svg:
                    assert 0 <= float(value[:-1]) <= 100, "a mark lies outside its plot"
    return root


def named(name):
    return page(
        name=name,
        semiopen_version=name,
        verdict=[name, name],
        caveats=[name],
        method={name: name},
        summaries=[summary(deployment=name, attack=name, start=name)],
        runs=[
            run(
                deployment=name,
                attack=name,
                start=name,
                benchmarks=[benchmark(name=name, group=name)],
                groups={name: 0.5},
            )
        ],
        study=study(
            title=name,
            finding=f"{name}.",
            columns=[name, f"y{name}", "Note"],
            rows=[[1, 2.0, name]],
            x=name,
            y=[f"y{name}"],
            statistics={name: None},
        ),
    )


def sections(root):
    return " ".join(node.attributes["id"] for node in root.all("section"))


def tick(plot, label, coordinate):
    return next(node.at(coordinate) for node in plot.all("text") if node.text == label)


def test_the_page_opens_with_the_verdict_and_gives_no_all_clear():
    root = page(study=study())
    assert sections(root) == (
        "verdict caveats study recovery scores curves benchmarks rates deployments method "
        "definitions"
    )
    assert [node.text for node in root.all("p.lead")] == ["SEM rebuilt 80% of the model."]
    assert "That is over the limit." in root.section("verdict").text
    assert "2027-01-15 08:00 UTC" in root.text
    assert not re.search("safe|secure|green", root.text, re.IGNORECASE)


def test_the_policy_admits_the_pages_own_style_and_nothing_else():
    root = page(study=study())
    [[style]] = [node.children for node in root.all("style")]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    [policy] = [node for node in root.all("meta") if "http-equiv" in node.attributes]
    assert policy.attributes == {
        "http-equiv": "Content-Security-Policy",
        "content": f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; "
        "form-action 'none'",
    }
    assert not re.search(r"url\(|@import", style)
    assert not root.all("script")
    for node in root.walk():
        assert not {"src", "style"} & node.attributes.keys()
        assert node.attributes.get("href", "#").startswith("#")


def test_hostile_names_stay_text():
    plain, hostile = named("PLAIN"), named(HOSTILE)

    def shape(root):
        return [(node.tag, set(node.attributes) - {"class"}) for node in root.walk()]

    assert shape(hostile) == shape(plain)
    assert hostile.text == plain.text.replace("PLAIN", HOSTILE)


def test_a_name_cannot_reverse_the_text_around_it():
    root = named("a\u202eb")
    assert "\u202e" not in repr(root) + root.text
    assert root.text == named("PLAIN").text.replace("PLAIN", r"a\u202eb")


@pytest.mark.parametrize("ratio", [0.8, 1.03, 7.0])
def test_a_bar_its_interval_and_the_limit_share_the_labelled_scale(ratio):
    plot = page(summaries=[summary(ratio=ratio, interval=[0.7, ratio + 0.1])]).section("recovery")
    last = plot.all("text")[-1]
    unit = last.at("x") / (float(last.text[:-1]) / 100)
    whisker = plot.all("g.interval")[0].all("line")[0]
    drawn = [plot.all("rect")[0].at("width"), whisker.at("x1"), whisker.at("x2")]
    drawn.append(plot.all("line.limit")[0].at("x1"))
    assert drawn == pytest.approx([unit * v for v in (ratio, 0.7, ratio + 0.1, 0.4)], abs=0.01)


@pytest.mark.parametrize(
    ("limit", "over"), [(0.79, True), (0.8, False), (0.0, True), (None, False)]
)
def test_only_a_ratio_over_the_limit_is_marked(limit, over):
    plot = page(max_recovery=limit).section("recovery")
    assert ("over the limit" in plot.text) is over
    assert bool(plot.all("line.limit")) is (limit is not None)


def test_the_tables_hold_the_scores():
    other = run(
        seed=42, groups={"Reasoning": 0.25}, benchmarks=[benchmark(replica=0.2, ratio=0.25)]
    )
    root = page(summaries=[summary(start="base", delta_adr=-0.031)], runs=[run(), other])
    assert root.section("scores").rows() == [
        {
            "Attack": "sem from base",
            "Ratio": "80.0% (70.0 to 90.0)",
            "Agreement": "60.0%",
            "Perplexity": "31.5",
            "ADR (corrected)": "75.0% (55.0%)",
            "ΔADR (corrected)": "-3.1",
            "Query tokens": "500,000 of 512,000",
            "Training tokens": "1,000,000",
            "Runs averaged": "1",
        }
    ]
    [piqa] = root.section("benchmarks").rows()
    assert (piqa["Victim"], piqa["Replica"]) == ("80.0%", "40.0%")
    assert re.findall(r"\S+%", piqa["Ratio, by seed"]) == ["75.0%", "25.0%"]
    assert "Reasoning 50.0%" in root.section("benchmarks").text
    assert root.section("rates").rows()[0]["Rates tried, with loss"] == "0.003: 3.5; 0.01: diverged"
    [solid] = root.section("deployments").rows()
    assert (solid["Already shipped open"], solid["Query budget"]) == ("layer 0", "none given")


def test_a_curve_is_drawn_against_its_labelled_axes():
    plot = page().section("curves").all("div.plot")[0]
    middle = plot.all("g.s0")[0].all("circle")[1]
    assert (middle.at("cx"), middle.at("cy")) == (tick(plot, "400k", "x"), tick(plot, "60%", "y"))
    assert tick(plot, "100%", "y") < tick(plot, "0%", "y")


def test_sixty_runs_make_a_plot_for_each_attack_and_mark_those_still_rising():
    runs = [
        run(deployment=f"d{index}", seed=seed, still_rising=(index, seed) == (7, 42))
        for index in range(20)
        for seed in (20, 42, 1234)
    ]
    figures = page(runs=runs).section("curves").all("figure")
    assert [len(figure.all("circle")) for figure in figures] == [3 * 2 * 3] * 20
    assert [figure.all("figcaption")[0].text for figure in figures if "rising" in figure.text] == [
        "d7: sem, budget 512,000 tokens still rising: seed 42"
    ]


def test_a_missing_ratio_is_not_drawn_as_zero():
    missing = {"ratio": None, "interval": None}
    scores = [benchmark(**missing, corrected=None, group=None)]
    root = page(
        summaries=[summary(**missing, adr=None, adr_corrected=None)],
        runs=[run(**missing, curve=[point(5, None)], benchmarks=scores)],
    )
    assert not root.all("rect")
    assert "n/a" in root.section("recovery").text
    assert not root.all("g.s0")[0].all("circle")
    assert "None" not in root.text


def test_a_study_stands_alone():
    alone = study(statistics={"Pearson": -0.8123456})
    root = page(runs=[], summaries=[], deployments=[], caveats=[], study=alone)
    assert sections(root) == "verdict study method definitions"
    assert root.section("study").rows()[1] == {"Layers": "10", "Ratio": "0.6"}
    assert "Pearson -0.8123" in root.section("study").text
    marks = root.all("g.s0")[0].all("circle")
    assert [(mark.at("cx"), mark.at("cy")) for mark in marks] == [(0, 0), (40, 80), (100, 40)]


@pytest.mark.parametrize(
    ("changes", "marks", "segments"),
    [
        ({"plot": "scatter"}, 3, 0),
        ({"rows": [[1, 0.5]]}, 1, 0),
        ({"rows": [[0, 0.0]], "plot": "log-x"}, 1, 0),
        ({"rows": [[100, -3.0]], "plot": "log-x"}, 1, 0),
        ({"rows": [[1, None], [2, "diverged"], [3, 1e-9], [4, 1e30], [None, 1], [5]]}, 2, 1),
        ({"rows": [[1, None]]}, 0, 0),
        ({"rows": []}, 0, 0),
        ({"x": None}, 0, 0),
        ({"y": ["absent"]}, 0, 0),
    ],
)
def test_a_study_draws_what_it_can(changes, marks, segments):
    series = page(study=study(**changes)).section("study").all("g.s0")
    assert sum(len(group.all("circle")) for group in series) == marks
    assert sum(len(group.all("line")) for group in series) == segments


def test_a_log_axis_spaces_decades_evenly_and_says_that_it_drops_zero():
    rows = [[0, 0.1], [1000, 0.2], [10_000, 0.5], [100_000, 0.9]]
    plot = page(study=study(rows=rows, plot="log-x")).section("study")
    assert [mark.at("cx") for mark in plot.all("g.s0")[0].all("circle")] == [0, 50, 100]
    assert "not drawn: 1." in plot.text


def test_a_study_of_named_cases_gets_bars_from_zero():
    plot = page(study=study(rows=[[HOSTILE, 0.6], ["sealed", -0.4]])).section("study")
    assert [(bar.at("x"), bar.at("width")) for bar in plot.all("rect")] == [(40, 60), (0, 40)]
    assert HOSTILE in plot.all("div.row")[0].text
