"""`report.html`, in Chromium and from disk."""

import csv
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

import jaxperturb as jp
from jaxperturb.runs.job import Summary
from jaxperturb.runs.jobs.attack import AttackJob
from jaxperturb.runs.journal import Journal
from jaxperturb.runs.report import write_report
from tests.helpers import linear_model

HOSTILE = "=<img src=x onerror=\"document.title='hit'\">"
NAMES = ["cat", '</script><b>"x', "=1+1"]
LINEAR = linear_model((6, 8, 3), 3)
MODEL = jp.Classifier(LINEAR.function, LINEAR.weights, input_shape=(6, 8, 3), class_names=NAMES)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage window-size=1300,900"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    (folder / "in").mkdir()
    for name in [HOSTILE, *range(69)]:
        pixels = random.integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "in" / f"{name}.png")
    (folder / "in/broken.png").write_text("text")
    options = {"eps": 0.02, "steps": 3, "floats": True, "figures": 1}
    return jp.run_files(jp.pgd, MODEL, folder / "in", folder / "run", **options)


def _texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return browser.execute_script(script, selector)


def _choose(browser, name, value):
    Select(browser.find_element(By.ID, name)).select_by_value(value)


def _sort(browser, order):
    Select(browser.find_element(By.ID, "sort")).select_by_visible_text(order)


@pytest.mark.slow
def test_the_gallery_sorts_filters_and_turns_pages(browser, run):
    browser.get((run.path / "report.html").as_uri())
    rows = [row for row in run.rows if row["status"] == "ok"]
    failed = sum(not row["success"] for row in rows)
    assert (
        0 < failed < 59 and "pgd, untargeted, with eps 0.02 in L∞" in _texts(browser, "header")[0]
    )
    assert f"succeeded on {70 - failed} of 70 images" in _texts(browser, "#summary")[0]
    expected = ["unreadable"] + ["attack failed"] * failed + ["attack succeeded"] * (59 - failed)
    assert _texts(browser, ".verdict") == expected
    browser.find_element(By.ID, "next").click()
    assert len(_texts(browser, ".card")) == 11 and _texts(browser, "#shown") == ["61–71 of 71"]

    _choose(browser, "class", NAMES[1])
    of_class = [row for row in rows if row["label"] == 1]
    assert [text.split()[0] for text in _texts(browser, ".caption")] == [NAMES[1]] * len(of_class)
    Select(browser.find_element(By.ID, "score")).select_by_visible_text("probability")
    _sort(browser, "Highest score first")
    browser.find_element(By.ID, "most").send_keys("0.9")
    scores = [float(text.split()[1]) for text in _texts(browser, ".score")]
    within = [row["probability"] for row in of_class if row["probability"] <= 0.9]
    assert within and scores == pytest.approx(sorted(within, reverse=True), abs=1e-3)
    _choose(browser, "verdict", "unreadable")
    assert _texts(browser, "#shown") == ["No images"]
    assert browser.get_log("browser") == []  # where a missing picture would show


def test_order_and_range_are_those_of_the_table_also_after_back(browser, run):
    with open(run.path / "results.csv", newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
    rows.sort(key=lambda row: float(row["probability"]))
    browser.get((run.path / "report.html").as_uri())
    Select(browser.find_element(By.ID, "score")).select_by_visible_text("probability")
    _sort(browser, "Lowest score first")
    browser.find_element(By.ID, "least").send_keys(rows[30]["probability"])
    expected = [f"in/{row['file'].rpartition('/')[2]}" for row in rows[30:]]
    assert len({f"{float(row['probability']):.4g}" for row in rows[30:]}) < 40, "4 digits would tie"
    assert _texts(browser, ".file") == expected
    browser.get("about:blank")
    browser.back()
    assert _texts(browser, ".file") == expected
    assert browser.find_element(By.ID, "sort").get_property("value") == "Lowest score first"


def test_an_open_image_has_neighbours_and_says_why_it_is_small(browser, run):
    browser.get((run.path / "report.html").as_uri())
    _sort(browser, "As in the input")
    browser.find_elements(By.CLASS_NAME, "card")[59].click()
    browser.switch_to.active_element.send_keys(Keys.ARROW_RIGHT)
    assert _texts(browser, "dialog h2") == [run.rows[60]["file"]]
    assert 'Raise the setting "figures" for more' in _texts(browser, "dialog")[0]
    browser.find_element(By.ID, "earlier").click()
    assert _texts(browser, "dialog h2") == [run.rows[59]["file"]]


def test_markup_in_names_stays_text(browser, run):
    browser.get((run.path / "report.html").as_uri())
    browser.find_element(By.ID, "search").send_keys("ONERROR")
    assert _texts(browser, ".file") == [f"in/{HOSTILE}.png"]
    browser.find_element(By.CLASS_NAME, "card").click()
    assert _texts(browser, "dialog h2")[0].endswith(f"{HOSTILE}.png")
    assert browser.title == "jaxperturb attack pgd"
    assert browser.find_elements(By.CSS_SELECTOR, "b, img") == []
    assert "://" not in (run.path / "report.html").read_text()
    assert ",'=1+1," in (run.path / "results.csv").read_text()


def test_ten_thousand_images_put_only_one_page_into_the_document(browser, run, tmp_path):
    records = (list(Journal(run.path).records()) * 141)[:10_000]
    job, counts = AttackJob(MODEL, jp.pgd), Counter(ok=10_000)
    write_report(tmp_path, job, run.settings, Summary([], {}), counts, records)
    browser.get((tmp_path / "report.html").as_uri())
    _sort(browser, "By class")
    assert _texts(browser, "#shown") == ["1–60 of 10,000"]
    assert len(_texts(browser, "*")) < 1000
