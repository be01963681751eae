"""The manual against the code."""

import itertools
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, commands_in

from t5x_lite import config as configs
from t5x_lite import parts
from t5x_lite.api.model import Model
from t5x_lite.cli import main
from t5x_lite.models.modernbert import ModernBert

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """Of its headings, as GitHub makes them."""
    prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def keys_of_tasks():
    return {name for task in parts.TASKS for name in configs.keys_of(configs.defaults(task))}


def test_the_reference_pages_are_what_the_code_gives():
    for page, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert read(page) == text, "Run: make docs"


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@each_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands_in(read(page)):
        if words[0] not in ("legacy", "--help"):
            args = main._parse(words)
            usual = "lm_demo" if "--config.decode.chat=true" in words else "demo"
            configs.load(getattr(args, "config", None) or usual, args.overrides)


@each_page
def test_the_keys_and_source_files_that_it_names_exist(page):
    keys = keys_of_tasks()
    groups = "|".join({name.partition(".")[0] for name in keys if "." in name})
    named = set(re.findall(rf"`(?:--config\.)?((?:{groups})\.[a-z_\d]+)[`=]", read(page)))
    others = {"model.module", "model.params", "model.safetensors", "model.onnx"}
    others |= ModernBert.keys.keys()
    others |= {f"model.{name}" for name in vars(Model)}
    files = {name for name in named if re.search(r"\.(py|txt|log|json|en|de|tf_record)$", name)}
    assert named - others - files <= keys
    for path in re.findall(r"`((?:\w+/)+\w+\.py)`", read(page)):
        assert (ROOT / path).exists() or (ROOT / "t5x_lite" / path).exists(), path


def test_nothing_is_left_out():
    manual, readme = "".join(map(read, PAGES)), read(README)
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert [x for x in keys_of_tasks() if not re.search(rf"`{x}[`=]", manual)] == []
    assert [x for x in configs.recipes() if f"`{x}`" not in manual] == []
    assert [x for x in extras.keys() - {"dev", "docs", "peers"} if f"`{x}`" not in readme] == []
    assert [x for x in PAGES[1:] if f"({x.relative_to(ROOT)}" not in readme] == []
    assert {words[0] for page in PAGES for words in commands_in(read(page))} >= set(main.COMMANDS)


def test_the_architecture_page_has_the_layers_that_the_linter_holds():
    contracts = tomllib.loads(read(ROOT / "pyproject.toml"))["tool"]["importlinter"]["contracts"]
    layers = [re.split(" [|:] ", layer) for layer in contracts[0]["layers"]]
    depth = {name: at for at, layer in enumerate(layers) for name in layer}
    table = read(ROOT / "docs/architecture.md").partition("## The folders")[2].partition("##")[0]
    rows = [re.findall(r"`(\w+)/?`", x) for x in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)]
    assert sorted(itertools.chain(*rows)) == sorted(depth)
    tops = [min(depth[name] for name in row) for row in rows]
    assert tops == sorted(tops)


def test_help_lists_the_recipes_without_importing_jax():
    code = "from t5x_lite.cli.main import *\ntry: main()\nfinally: print('jax' in sys.modules)"
    for command in ["", *main.COMMANDS]:
        done = subprocess.run(
            [sys.executable, "-c", code, *command.split(), "--help"], capture_output=True, text=True
        )
        assert done.stdout.endswith("False\n"), command
        assert command or all(recipe in done.stdout for recipe in configs.recipes())
