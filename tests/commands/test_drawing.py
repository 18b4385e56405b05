import pytest
import trio
from rich.console import Console

import broker_sim
import dagwatch
from dagwatch._cli.monitoring.drawing import draw_layout


def drawn(change, width, height):
    async def layout():
        async with (
            broker_sim.open_simulator(in_memory=True) as sim,
            dagwatch.open_client(sim.url) as client,
        ):
            change(sim)
            async with client.open_watch("t") as watch:
                return watch.layout

    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(draw_layout(trio.run(layout), width, height))
    return [line.rstrip() for line in capture.get().splitlines()]


def split_and_merge(sim):
    sim.create("t")
    sim.split("t", 0)
    sim.split("t", 1)
    sim.merge("t", 4, 2)


def long_history(sim):
    sim.create("t", 3)
    for number in range(200):
        sim.split("t", number)


def test_a_merged_segment_stands_once_in_the_tree():
    assert drawn(split_and_merge, 50, 20) == [
        "· 0 0000-ffff sealed → 1, 2",
        "├─· 1 0000-7fff sealed → 3, 4",
        "│ ├─█ 3 0000-3fff 25%",
        "│ └─· 4 4000-7fff sealed → 5",
        "│   └─▒ 5 4000-ffff 75%",
        "└─· 2 8000-ffff sealed → 5",
    ]


def test_the_ring_gives_each_segment_its_share():
    ring = "".join(line[:27] for line in drawn(split_and_merge, 80, 20))
    assert ring.count("▒") / ring.count("█") == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize(("width", "height"), [(80, 17), (30, 5), (200, 60)])
def test_a_large_layout_fits_and_says_what_is_left_out(width, height):
    lines = drawn(long_history, width, height)
    assert len(lines) <= height
    assert lines[-1].endswith(f"… and {403 - (height - 1)} more")


def test_a_classic_topic_is_a_list_of_partitions():
    assert drawn(lambda sim: sim.create_classic("t", 2), 80, 20) == ["partition 0", "partition 1"]
