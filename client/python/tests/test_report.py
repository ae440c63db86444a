"""The page of `timecrypt report`, in Chromium."""

import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import timecrypt

TRICKY = "</script><img src=x onerror=alert(1)><!--&amp;"
DESK = {"viewport": {"width": 1200, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("SKIPPED: the page in a browser, which takes chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a report. Anything that it loads, logs or pops up fails the test."""
    pages, events = [], []

    def show(view, *flags, home=None, device=DESK):
        cli("report", view, "-o", "report.html", *flags, home=home)
        assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600
        pages.append(page := browser.new_page(**device))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.on("request", lambda request: request.is_navigation_request() or events.append(request))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert events == []


@pytest.fixture
def ward(db, name):
    """Ten days of two patients. One has no rows on the 4th and the 5th."""
    time = pd.date_range("2025-03-01", "2025-03-11", freq="10min", tz="UTC", inclusive="left")
    frame = pd.DataFrame(
        {"time": time, "patient": TRICKY, TRICKY: 60.0 + time.day + time.minute / 10, "secret": 4711.0}
    )
    db.write(
        name, [frame[~time.day.isin([4, 5])], frame.assign(patient="p2", **{TRICKY: 90.0})], tags="patient", window="1h"
    )
    return name


def strokes(page, kind="line"):
    """For each line of the first chart, how many unbroken stretches it has."""
    return [path.get_attribute("d").count("M") for path in page.locator("section").first.locator(f".{kind}").all()]


def shown_range(page):
    return [pd.Timestamp(end) for end in page.locator("nav output").inner_text().split(" to ")]


@pytest.mark.parametrize("device", [DESK, PHONE], ids=["desk", "phone"])
def test_a_reader_sees_its_view_with_its_gaps(db, ward, reader_home, show, tmp_path, device):
    policy = {"fields": [TRICKY], "by": ["patient"], "resolution": "1h", "from": "2025-03-02", "to": "2025-03-09"}
    db.create_view({"name": ward, "table": ward, **policy})
    db.grant(ward, timecrypt.connect(home=reader_home).public_key)
    before = pd.Timestamp.now("UTC").tz_localize(None).floor("s")
    page = show(ward, home=reader_home, device=device)

    facts = dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))
    assert facts["Owner"] == db.public_key
    assert before <= pd.Timestamp(facts["Verified"][:19]) <= pd.Timestamp.now("UTC").tz_localize(None)
    assert page.locator("h2").all_inner_texts() == [TRICKY]
    assert page.locator("label").all_inner_texts() == [f"patient = {TRICKY}", "patient = p2"]
    assert page.locator("img").count() == 0
    assert not re.search(r"secret|4711\.0", (tmp_path / "report.html").read_text())
    assert strokes(page) == strokes(page, "band") == [2, 1]
    assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]

    whole = shown_range(page)
    assert whole == [pd.Timestamp("2025-03-02"), pd.Timestamp("2025-03-08 23:00")]
    press = "tap" if device is PHONE else "click"
    for button in ("Zoom in", "Zoom in", "Later", "Later", "Later"):
        getattr(page.get_by_label(button), press)()
    assert whole[0] + pd.Timedelta(days=4) < shown_range(page)[0]
    assert strokes(page) == [1, 1]
    getattr(page.get_by_label("Show all"), press)()
    assert shown_range(page) == whole

    plot = page.locator("section > svg")
    getattr(plot, press)(position={"x": plot.bounding_box()["width"] - 25, "y": 220})
    assert re.fullmatch(
        r"2025-03-08 \d\d:00:00 · .* · avg 70.5 · min 68 · max 73", page.locator("section output").inner_text()
    )
    page.get_by_label("patient = p2").uncheck()
    assert strokes(page) == [2]


def test_a_view_of_points_shows_each_and_zooms_by_dragging(db, ward, show):
    db.write(ward, {"time": [pd.Timestamp("2025-03-05", tz="UTC")], "patient": [TRICKY], TRICKY: [75.0]})
    db.create_view({"name": ward, "table": ward, "where": {"patient": [TRICKY]}})
    page = show(ward, "--timezone=Asia/Kolkata")
    assert page.locator("h2").all_inner_texts() == [TRICKY, "secret"]
    assert (strokes(page), strokes(page, "dots")) == ([2], [1])
    assert shown_range(page)[0] == pd.Timestamp("2025-03-01 05:30")

    box = page.locator("section > svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 100)
    page.mouse.up()
    first, last = shown_range(page)
    assert first.day in (7, 8)
    assert pd.Timedelta(hours=20) < last - first < pd.Timedelta(hours=30)

    narrowed = show(ward, "--where=patient=p2").locator("main").inner_text()
    assert "There are no values." in narrowed
    assert "only a part of the view: patient=p2" in narrowed


def test_many_points_become_buckets(db, name, show):
    db.write(name, {"time": pd.date_range("2025-03-01", periods=400_000, freq="500ms"), "n": [1.0, 3.0] * 200_000})
    db.create_view({"name": name, "table": name})
    page = show(name)
    assert page.locator("section p").inner_text().startswith("Average per 1s")
    assert strokes(page) == [1]


def test_no_page_is_written_of_what_does_not_verify(db, ward, cli, sql, tmp_path):
    db.create_view({"name": ward, "table": ward})
    assert b"no view" in cli("report", "none", "-o", "report.html", status=1)
    sql.execute(f"DELETE FROM tc_{ward}.chunks WHERE time >= '2025-03-09'")
    cli("report", ward, "-o", "report.html", status=3)
    assert not (tmp_path / "report.html").exists()
