"""The page, in Debian's chromium."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from collection import read_csv, write_patterns

import ssltk

pytestmark = pytest.mark.libraries
MARKUP = '</script><img src=x onerror="document.title=1">, é'


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(argument)
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "downloads")})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def press(browser, *keys):
    from selenium.webdriver import ActionChains

    ActionChains(browser).send_keys(*keys).perform()


def shown(browser):
    return [x.get_attribute("textContent") for x in browser.find_elements("css selector", "figure b")]


def save(browser):
    from selenium.webdriver.support.wait import WebDriverWait

    browser.find_element("id", "save").click()
    WebDriverWait(browser, 60, 0.05).until(lambda _: os.path.exists("downloads/table.csv"))
    os.replace("downloads/table.csv", "table.csv")
    return read_csv("table.csv")


def test_labels_are_typed_undone_kept_saved_and_read_back(browser, pixels):
    from selenium.webdriver import Keys

    write_patterns("photos", np.arange(30) % 3)
    Path("photos/0_0.png").rename("photos/=<b>x.png")
    keys = ssltk.select(pixels, "photos", "table.csv", 30)
    browser.get(Path("table.html").absolute().as_uri())
    assert browser.execute_script("return [...document.images].every((image) => image.naturalWidth == 224)")
    press(browser, "+", "=oak", Keys.ENTER, "+", MARKUP, Keys.ENTER, "1", "2", "2", Keys.BACKSPACE, "1")
    typed = ["=oak", MARKUP, "=oak", MARKUP, "=oak"]
    browser.refresh()
    assert shown(browser)[:6] == [*typed, "?"]
    press(browser, Keys.BACKSPACE)
    assert shown(browser)[:5] == [*typed[:4], "?"]
    rows = save(browser)
    assert [row["label"] for row in rows[:5]] == ["'=oak", MARKUP, "'=oak", MARKUP, ""]
    assert "'=<b>x.png" in [row["key"] for row in rows]
    found = ssltk.predict(pixels, "table.csv", "photos")
    assert [dict(zip(found.keys, found.labels, strict=True))[key] for key in keys[:4]] == typed[:4]

    assert ssltk.select(pixels, "photos", "table.csv", 1) == []
    browser.refresh()
    guess = shown(browser)[0]
    press(browser, Keys.ENTER)
    assert [row["label"].lstrip("'") for row in save(browser)[:5]] == [*typed[:4], guess.removesuffix("?")]
    assert browser.title == "table.csv · ssltk" and len(browser.find_elements("tag name", "img")) == 26
    assert browser.get_log("browser") == []


@pytest.mark.parametrize(("kind", "expected"), [("labels", ["1.5|2", "2", ""]), ("value", ["1.5", "2", ""])])
def test_several_classes_and_numbers_can_be_given(browser, pixels, kind, expected):
    from selenium.webdriver import Keys

    write_patterns("photos", np.arange(3))
    ssltk.select(pixels, "photos", "table.csv", 3, overrides={f"data.columns.{kind}": kind})
    browser.get(Path("table.html").absolute().as_uri())
    press(browser, "+", "1.5", Keys.ENTER, "+", "2", Keys.ENTER, Keys.ENTER, "1", "2", "1")
    assert [row[kind] for row in save(browser)] == expected
