"""What the pages mention outside their blocks exists: links, names and benchmarks' options."""

import re
import runpy
import sys

import pytest

import jaxperturb as jp
import torch_bridge as tb
from tests.docs.pages import PAGES, prose

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


@every_page
def test_public_names_exist(page):
    names = {"jp": dir(jp), "tb": dir(tb)}
    for package, name in re.findall(r"`(jp|tb)\.(\w+)", prose(page)):
        assert name in names[package], f"{package}.{name}"


@every_page
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_benchmarks_have_the_options_that_are_quoted(page, monkeypatch, capsys):
    """The figures' own commands need data sets and up to hours, so they are not run."""
    for module, arguments in re.findall(r"`python -m (benchmarks[\w.]*)([^`]*)`", prose(page)):
        monkeypatch.setattr(sys, "argv", [module, "--help"])
        with pytest.raises(SystemExit):
            runpy.run_module(module, run_name="__main__")
        options = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", arguments)) <= set(options), module
