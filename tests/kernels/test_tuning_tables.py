import pytest

from loramux.kernels.tuning import tables


def test_only_an_architecture_that_ships_no_tables_may_lack_one(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    load = tables.load_table.__wrapped__  # which leaves the cache to other tests
    assert load("sm_89", "lora", dict) == []
    with pytest.raises(FileNotFoundError, match=r"sm_90/lora\.json"):
        load("sm_90", "lora", dict)
