"""The table of statuses, against the codes that the source raises and those that the docs list."""

import ast
import re
from pathlib import Path

from loramux.app.api.http.errors import STATUS

ROOT = Path(__file__).parents[4]
RAISERS = "Problem", "Failure", "NoAdapter"
# These stop a start or a command, so that no client sees them.
BEFORE_SERVING = {"invalid_redis_url", "model_refused"}
BEFORE_SERVING |= {"store_exists", "store_format", "store_of_another_base", "store_unfit"}


def codes(node):
    match node:
        case ast.Constant(str(code)):
            return {code}
        case ast.IfExp(body=one, orelse=other):
            return codes(one) | codes(other)
        case ast.JoinedStr([_, ast.Constant(ending)]):  # a sandbox names the kind of its program
            return {f"template{ending}", f"tokenizer{ending}"}
    assert re.search(r"\.(code|kind)$", ast.unparse(node)), "a code is spelt out, or is passed on from another error"
    return set()


def raised_in(path):
    tree = ast.parse(path.read_text())
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    found = [call for call in calls if ast.unparse(call.func) in RAISERS]
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and "Problem" in map(ast.unparse, node.bases) and node.name != "FixedStatus":
            inits = [call for call in ast.walk(node) if call in calls and ast.unparse(call.func) == "super().__init__"]
            assert inits or node.name in RAISERS
            found += inits
    return set().union(*(codes(call.args[0]) for call in found))


def test_the_table_has_exactly_the_codes_that_the_server_raises():
    paths = [path for path in (ROOT / "app").rglob("*.py") if not path.is_relative_to(ROOT / "app/cli")]
    assert set().union(*map(raised_in, paths)) == STATUS.keys()


def test_the_docs_list_each_code_under_its_status():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "store.md"))
    rows = re.findall(r"^\| ([45]\d\d(?:, \d+)*) \|(.*)", text, re.MULTILINE)
    missing = [
        kind
        for kind, status in STATUS.items()
        if not any(str(status) in statuses and f"`{kind.partition('/')[0]}`" in row for statuses, row in rows)
    ]
    assert set(missing) == BEFORE_SERVING
