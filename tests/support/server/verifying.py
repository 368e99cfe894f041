"""`loramux verify`, in the test's own process."""

import json

from typer.testing import CliRunner

from loramux.app.cli.main import app
from tests.support.server.serving import ADMIN_KEY


def run_verify(server, *arguments):
    command = ["verify", *map(str, arguments), "--url", server.url, "--admin-key", ADMIN_KEY]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def verdict_of(server, *arguments):
    """What `--json` prints, with the causes that it suspects. The exit status must agree with it."""
    result = run_verify(server, *arguments, "--json")
    print(verdict := json.loads(result.stdout))
    assert "code" not in verdict, verdict
    assert result.exit_code == (0 if verdict["passed"] else 1 if verdict["suspects"] else 3)
    return verdict | {"causes": [suspect["cause"] for suspect in verdict["suspects"]]}
