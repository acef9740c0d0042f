"""Every Python block of the documentation runs, and every docstring's examples give what they show."""

import ast
import doctest
import importlib.util
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import actkit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    **{name: getattr(actkit, name) for name in actkit.__all__},
    **{f"onnx.{name}": getattr(actkit.onnx, name) for name in actkit.onnx.__all__},
    **{f"image.{name}": getattr(actkit.image, name) for name in actkit.image.__all__},
}
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def scripts_of(page):
    """The page's Python blocks as one program, each line under the number that it has in the page.

    A block that starts processes is a program by itself, or each of them would load the other blocks' libraries too.
    """
    text, shared, alone = page.read_text("utf-8"), "", []
    for block in re.finditer(r"(?ms)^( *)```python\n(.*?)^\1```", text):
        code, start = textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        if "__main__" in code:
            alone.append("\n" * start + code)
        else:
            shared += "\n" * (start - shared.count("\n")) + code
    return [script for script in (shared, *alone) if script]


def imports_of(script):
    names = set()
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def runnable_pages():
    for page in filter(Path.exists, PAGES):
        for script in scripts_of(page):
            on_cupy = re.search(r"^\s*(import|from) cupy", script, re.MULTILINE)
            yield pytest.param(page, script, id=page.name, marks=[pytest.mark.cupy] if on_cupy else [])


@pytest.mark.slow
@pytest.mark.parametrize(("page", "script"), list(runnable_pages()))
def test_a_pages_blocks_run(page, script, tmp_path, request):
    """As a script in a process of its own, since a page may change settings or start a local cluster."""
    needs = imports_of(script)
    if missing := sorted(name for name in needs if not importlib.util.find_spec(name)):
        pytest.skip(f"{page.name} needs {', '.join(missing)}")
    if "cupy" in needs:  # on a GPU if there is one, else on host memory
        request.getfixturevalue("cupy")
        script = "import tests.backends.cuda; tests.backends.cuda.load()" + script
    (tmp_path / "page.py").write_text(script, "utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, f"line numbers are those of {page}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_examples(name):
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"actkit": actkit, "np": np}, name, None, None)
    report = []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE).run(
        examples, out=report.append
    )
    assert results.attempted and not results.failed, "".join(report)


def test_every_built_in_kernel_has_an_example():
    assert [n for n, value in PUBLIC.items() if isinstance(value, actkit.Kernel) and n not in WITH_EXAMPLES] == []
