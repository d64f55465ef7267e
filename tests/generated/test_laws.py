"""Every pair of a habit and a setting that needs no launch, and a sample of the others."""

import pytest

from generated.drawing import Draw, covering_draws, draw, refused_when_sharded
from generated.laws import hold_to_the_laws

LAUNCHED = [
    *(draw(seed, "two") for seed in range(3)),
    draw(0, "stand-in"),
    Draw.of("stand-in Dropout AssignedBuffer Masks bf16 freeze recompute"),
    Draw.of("two shard Thawing ReferenceCopy Lookahead LinearLR RareBuffer ema recompute"),
    Draw.of("two BoundedEmbedding CountOverProcesses GrowthByRows GrowingCache Masks fp16 workers"),
    Draw.of("two exact-sum RareBuffer"),
    Draw.of("compile Dropout LateHook"),
    *refused_when_sharded(),
]


@pytest.mark.parametrize("drawn", [*LAUNCHED, *covering_draws()], ids=str)
def test_drawn_run_keeps_every_law(drawn, tmp_path_factory):
    hold_to_the_laws(drawn, tmp_path_factory.mktemp("draw", numbered=True))
