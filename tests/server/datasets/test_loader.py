from server.datasets import loader
from server.datasets.loader import DatasetLoader
from tests.support.labeled_data import build_table_rows, make_labeled_flow, write_csv


def test_large_table_is_sampled_uniformly(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MAX_ROWS_PER_STRATUM", 100)
    flows = [make_labeled_flow(flow_duration=index) for index in range(1000)] + [make_labeled_flow("Bot")] * 7
    loaded = DatasetLoader([write_csv(tmp_path / "t.csv", build_table_rows(flows))]).load()
    assert dict(loaded.metadata["label"].value_counts().rows()) == {"benign": 100, "botnet": 7}
    assert 400 < loaded.values[:100, 0].mean() < 600
