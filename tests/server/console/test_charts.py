from server.console import charts


def test_timeline_stacks_attack_classes_to_scale():
    counts = [(0, "dos", 10), (0, "portscan", 20), (120, "worm", 4), (600, "dos", 99)]
    chart = charts.build_timeline(counts, 30, 240, 60)
    assert [tick.label for tick in chart.y_ticks] == ["0", "20", "40"]
    assert [(bar.left, bar.total) for bar in chart.bars] == [(0, 30), (50, 4)]
    assert [(segment.top, segment.height) for segment in chart.bars[0].segments] == [(50, 50), (25, 25)]
    assert chart.legend == [("portscan", 20), ("dos", 10), ("worm", 4)]
