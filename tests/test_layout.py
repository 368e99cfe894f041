"""Rules for the tests themselves."""

import ast
import re

from tests.support.paths import ROOT


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module_or_a_conftest():
    """What two modules need goes in tests/support."""
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for name in imported_names(path)
        if re.match(r"tests\b.*\.(test_|conftest)", name)
    ]
    assert not found
