from loramux.app.common import free_memory
from loramux.app.common.messages import EngineSettings
from loramux.app.registry.cache.host_tier import default_budget
from tests.support.engine.harness import Harness


def test_default_budgets_follow_a_containers_limit(model_folder, monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{100 << 20}\n")
    monkeypatch.setattr(free_memory, "CONTAINER_LIMITS", [tmp_path / n for n in ("absent", "unlimited", "limited")])
    assert default_budget() == 24 << 20
    assert Harness(EngineSettings(model_folder=str(model_folder))).engine.ready().adapter_memory == 15 << 20
