"""The report, in a real browser."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from playwright.sync_api import sync_playwright

import tilewright as tw
from tests import networks
from tests.programs import program
from tilewright.backend import backends_for
from tilewright.database.nights import Outcome, add_outcome
from tilewright.database.store import Database
from tilewright.database.tables import tasks
from tilewright.options.config import Options
from tilewright.options.settings import Settings
from tilewright.report.page import write_page
from tilewright.report.profile import recipe
from tilewright.report.sections import sections_of

MARKUP = """</pre></svg><img src=x onerror="document.title='ran'">{{7*7}}"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("report"), networks.mlp()
    model.graph.node[0].name = MARKUP
    onnx.save(model, path := folder / "m.onnx")
    tw.tune(tw.from_onnx(path), trials=9, db=folder / "a.db", threads=1)
    machine, options = (
        backends_for(Settings.of(threads=1))["cpu"].machine,
        recipe(Options(threads=1)),
    )
    with Database(folder / "a.db") as database:
        for status, ms in [("published", 3), ("regression", 4), ("failed", None), ("published", 2)]:
            add_outcome(database, Outcome(MARKUP, str(path), machine, status, options, ms, 3))
        task = database.rows(tasks.select())[0].key
        good = database.best(task, machine, None, False)[0]
        database.add(machine, replace(good, id="x", score=None, failure="crash", detail=MARKUP))
        write_page(folder / "report.html", "Report", MARKUP, sections_of(database, None, Options()))
    return folder / "report.html"


def brightness(page, style):
    colour = page.evaluate(f"getComputedStyle(document.body).{style}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def test_the_page_is_whole_offline_readable_and_keeps_names_as_text(report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(report).as_uri())
        assert requests == [report.as_uri()]

        assert page.locator("h3").all_inner_texts() == [
            "Latency by night",
            "Best time against trials",
            "Where the time goes",
            "Roofline",
            "Kernels and their schedules",
            "Failures by reason",
        ]
        assert page.locator(".nights .dot").count() == 4
        assert page.locator(".roofline .dot").count() == 3
        assert "in vector(" in page.locator("pre").first.inner_text()
        assert "Crashed" in page.inner_text(".failures")

        assert page.locator("img, script").count() == 0
        for place in ("h2", "header", ".failures", ".schedules"):
            assert MARKUP in page.text_content(place)

        for scheme, sign in (("light", 1), ("dark", -1)):
            page.emulate_media(color_scheme=scheme)
            assert sign * (brightness(page, "backgroundColor") - brightness(page, "color")) > 0.7
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
