"""The manual's Python blocks run, page by page, and its links lead somewhere."""

import re
import warnings
from pathlib import Path

import pytest

import jaxfold as jf

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, names = page.read_text(), {}
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    with warnings.catch_warnings(action="error", category=jf.FallbackWarning):
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(block, str(page), "exec"), names)
