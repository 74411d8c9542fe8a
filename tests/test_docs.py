"""The manual's code runs, its links lead somewhere, and its map of the modules is true."""

import re
from pathlib import Path

import pytest

import jaxzero
from benchmarks.catalogue import discover

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {}
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile(block, str(page), "exec"), names)
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_export_and_optimizer_is_listed():
    api, table = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "optimizers.md"))
    assert [name for name in jaxzero.__all__ + jaxzero.checkpoint.__all__ if name not in api] == []
    assert [name for name in discover() if f"| `{name}` |" not in table] == []


def test_imports_flow_one_way():
    rows = (ROOT / "docs" / "how-it-works.md").read_text("utf-8").partition("## Modules")[2]
    layer_of, layer = {}, 0
    for title, modules in re.findall(r"(?m)^\|([^|]*)\| (`[^|]*)\|", rows):
        layer += bool(title.strip())
        layer_of |= dict.fromkeys(re.findall(r"`(\w+)/?`", modules), layer)
    for path in (ROOT / "jaxzero").rglob("*.py"):
        module = path.relative_to(ROOT / "jaxzero").parts[0].removesuffix(".py")
        if not module.startswith("__"):
            imports = re.findall(
                r"(?m)^from jaxzero(?:\.(\w+)| import (.*))", path.read_text("utf-8")
            )
            used = {name for pair in imports for name in re.findall(r"\w+", " ".join(pair))}
            assert all(layer_of.get(name, 0) <= layer_of[module] for name in used), path
