"""The rules of the tree: which way imports run, how large a folder gets, and that the docs' links lead somewhere."""

import ast
import graphlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = (ROOT / "wake_gateway", ROOT / "collector" / "wake_collector", ROOT / "sdk_lite" / "wake")
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in package.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
MAX_MODULES = 15

# A part may import those in the rows above its own, and no other.
LAYERS = {
    "wake_gateway": [
        "bounded config display protocols",
        "identity",
        "brake",
        "capture",
        "core",
        "transport",
        "proxy sandbox",
        "runtime",
        "demo",
        "cli",
        "__main__",
    ],
    "wake_collector": [
        "errors json_repair nesting durable progress",
        "redaction content",
        "log",
        "record",
        "keys verification",
        "intake provenance",
        "console erasure",
    ],
}
SOCKETS = {"socket", "ssl", "aiohttp", "httpx", "mitmproxy", "wake_gateway.transport"}
IO = SOCKETS | {"asyncio", "os", "pathlib", "sqlite3", "subprocess", "threading", "concurrent", "logging"}


def imports_of(module):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (
                name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names
            )


def is_in(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES}

    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("package", LAYERS)
def test_the_parts_of_a_package_lie_in_layers(package):
    layer = defaultdict(lambda: -1, {part: row for row, parts in enumerate(LAYERS[package]) for part in parts.split()})
    parts = {module: module.split(".")[1] for module in MODULES if module.startswith(f"{package}.")}

    assert set(parts.values()) <= layer.keys()
    assert not [
        (module, name)
        for module, part in parts.items()
        for name in imports_of(module)
        if name in parts and parts[name] != part and layer[parts[name]] >= layer[part]
    ]


@pytest.mark.parametrize(
    ("package", "but_for", "forbidden"),
    [
        ("wake", [], {"wake_collector", "wake_gateway", "cryptography", "mitmproxy"}),
        ("wake.schema", [], {"wake._export", "wake._tracing"} | SOCKETS),
        ("wake_collector", [], {"wake_gateway", "mitmproxy"}),
        ("wake_collector.content", [], IO),
        ("wake_gateway", ["wake_gateway.proxy"], {"mitmproxy"}),
        ("wake_gateway.protocols", [], IO),
        ("wake_gateway.brake.policy", [], IO | {"wake_gateway.brake.state", "wake_gateway.brake.tracking"}),
        ("wake_gateway.core", [], SOCKETS),
        ("wake_gateway.core.handlers", [], IO | {"wake_gateway.brake.brake", "wake_gateway.core.interfaces"}),
    ],
)
def test_a_part_imports_only_what_its_job_needs(package, but_for, forbidden):
    modules = [module for module in MODULES if is_in(module, [package]) and not is_in(module, but_for)]

    assert modules
    assert not [(module, name) for module in modules for name in imports_of(module) if is_in(name, forbidden)]


def test_no_folder_has_too_many_modules():
    sizes = Counter(path.parent for path in MODULES.values() if path.stem != "__init__")

    assert not {folder: size for folder, size in sizes.items() if size > MAX_MODULES}


def test_each_module_and_public_class_says_what_it_is():
    classes = [(module, node) for module, tree in TREES.items() for node in tree.body if isinstance(node, ast.ClassDef)]

    assert not [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    assert not [
        f"{module}.{node.name}" for module, node in classes if node.name[0] != "_" and not ast.get_docstring(node)
    ]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_to_a_page_and_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")

    assert not broken
