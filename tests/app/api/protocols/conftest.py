import pytest

from tests.support.server.agents import make_agent, registered


@pytest.fixture(scope="session")
def agent_folder(world):
    return make_agent(world, world.root / "agent")


@pytest.fixture(scope="module")
def agent(server, agent_folder):
    """The id of an adapter that recites a tool loop."""
    with registered(server, "agent", agent_folder) as id:
        yield id
