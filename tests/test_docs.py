"""The manual is true: its programs run, and what it links, names and quotes exists."""

import argparse
import dataclasses
import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from cann_ops_tilelang import cli
from cann_ops_tilelang.bench import cases
from tests.integrations.models import build
from tests.release import surface

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
RELEASED = sorted(ROOT.glob("tests/release/*/examples/*.txt"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Paths into the engines' sources, and to what a command writes.
FOREIGN = "vllm/", "vllm_ascend/", "sglang/", "nvidia/", "build/", "$"


def read(page):
    return page.read_text("utf-8")


def blocks(page, language):
    return [body for kind, body in FENCE.findall(read(page)) if kind == language]


def prose(page):
    return FENCE.sub("", read(page))


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def shell_commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line.removeprefix("./run "), comments=True) for line in lines]


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def small_models(monkeypatch):
    """Stand in for the checkpoints, one of which has 671 billion parameters."""
    families = {"DeepSeek-V3.2": "deepseek_v32", "DeepSeek-V4-Flash": "deepseek_v4"}
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda name: build(families.get(name.rpartition("/")[2], "llama")),
    )


@pytest.mark.usefixtures("small_models")
@for_each([page for page in PAGES if blocks(page, "python")])
def test_a_pages_examples_run_one_after_another(page, tmp_path):
    script = tmp_path / "examples.py"  # TileLang reads a kernel's source from its file
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    runpy.run_path(str(script))


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("script", RELEASED, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_the_examples_of_a_release_still_run(script):
    runpy.run_path(str(script))


@for_each(sorted(DOCS.glob("ops/*.md")))
def test_an_ops_page_opens_with_an_example_and_ends_with_its_limits(page):
    opening, *_, last = read(page).split("\n## ")
    assert "```python" in opening
    assert last.startswith("Limits\n")


@for_each([page for page in PAGES if blocks(page, "sh")])
def test_the_shell_commands_have_valid_arguments(page, monkeypatch):
    """Most need an accelerator or a download, so each stops once it has parsed its arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        sys.exit("parsed")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for program, *arguments in shell_commands(page):
        if program == "cann-ops-tilelang":
            with pytest.raises(SystemExit, match="parsed"):
                cli.main(arguments)
        elif program == "python" and arguments[0].endswith(".py"):
            monkeypatch.setattr(sys, "argv", arguments)
            with pytest.raises(SystemExit, match="parsed"):
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


def test_the_readme_gives_the_commands_that_ci_runs():
    shown = [" ".join(words) for words in shell_commands(ROOT / "README.md")]
    for command in ("cann-ops-tilelang demo", "pytest -n 2"):
        assert command in shown
        assert f"./run {command}" in read(ROOT / ".ci/run")


def anchors(page):
    """GitHub's rule: lower case, without punctuation, and with a hyphen for each space."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def links(page):
    """The file and the anchor, perhaps empty, of each relative link."""
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


@for_each(PAGES)
def test_every_link_and_anchor_resolves(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_links_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} <= linked


def test_every_path_that_a_page_names_exists():
    """A page may name a file by the end of its path, as in `cuda/plan.py`."""
    known = [f"/{path.name}" for path in ROOT.iterdir()]
    for folder in ("cann_ops_tilelang", "docs", "examples", "tests", "tools", ".ci"):
        known += [f"/{path.relative_to(ROOT)}" for path in (ROOT / folder).rglob("*")]
    missing = [
        (page.name, word)
        for page in PAGES
        for word in " ".join(code_spans(prose(page))).split()
        if re.fullmatch(r"[\w.$][\w./$]*(/|\.(py|cu|md|lock))", word)
        and not word.startswith(FOREIGN)
        if not any(path.endswith("/" + word.rstrip("/")) for path in known)
    ]
    assert missing == []


def test_the_api_page_lists_every_public_name_and_command():
    listed = set(code_spans(read(DOCS / "api.md")))
    for suffix in surface.MODULES:
        assert not suffix or suffix.removeprefix(".") in listed
        assert set(importlib.import_module(surface.PACKAGE + suffix).__all__) <= listed
    commands = {flag.split()[1] for flag in surface.flags()}
    assert {command for command in commands if not command.startswith("-")} <= listed


def test_the_signatures_are_the_functions_own():
    real = {
        name.rpartition(".")[2]: signature
        for name, signature in surface.signatures().items()
        if not name.startswith("torch.")
    }
    shown = [
        match.groups()
        for page in PAGES
        for block in blocks(page, "text")
        for match in re.finditer(r"^(\w+)(\(.*?\))$", block, re.MULTILINE | re.DOTALL)
    ]
    assert shown
    for name, signature in shown:
        assert " ".join(signature.split()).replace('"', "'") == real[name], name


def test_the_manifest_and_its_fields_are_the_drivers(tmp_path):
    page, manifest = DOCS / "guides/benchmarking.md", tmp_path / "cases.json"
    manifest.write_text(*blocks(page, "json"))
    assert cases.load(manifest)
    for op, workload in cases.WORKLOADS.items():
        required, optional = [], []
        for field in dataclasses.fields(workload):
            if field.default is dataclasses.MISSING:
                required.append(f"`{field.name}`")
            else:
                optional.append(f"`{field.name}` {json.dumps(field.default)}")
        assert f"| `{op}` | {', '.join(required)} | {', '.join(optional)} |" in read(page)


def test_the_readmes_times_are_those_of_the_performance_page():
    figures = re.findall(r"[\d.]*\d", read(DOCS / "performance.md"))
    quoted = re.findall(r"([\d.]+) [mµ]?s\b", read(ROOT / "README.md"))
    assert quoted
    assert set(quoted) <= set(figures)
