import numpy as np
import pytest

from foveal.protocol.prompt import PlacedTile, PreparedImage, Prompt, Tile


def test_hashing_looks_at_only_a_few_tiles_for_each_block(monkeypatch):
    tiles = [Tile.of({"pixels": [i] * 3}, 64) for i in range(1024)]
    images = tuple(PreparedImage("", (tile,)) for tile in tiles)
    prompt = Prompt((0,) * 65_536, images, tuple(np.arange(65_536).reshape(-1, 64)))
    looks = []

    def look(tile, name):
        looks.append(name)
        return object.__getattribute__(tile, name)

    monkeypatch.setattr(PlacedTile, "__getattribute__", look, raising=False)
    assert len(set(prompt.block_hashes)) == 4096
    assert 4096 < len(looks) < 20 * 4096


def test_positions_that_do_not_fit_fail_as_the_prompt_is_made():
    """They would otherwise fail in the engine, while it packs a batch of other requests."""
    image = PreparedImage("", (Tile.of({"pixels": [0]}, 4),), positions=np.zeros((3, 5), np.int64))
    with pytest.raises(ValueError, match="shape"):
        Prompt((0,) * 6, (image,), (np.arange(1, 5),))


def test_the_same_frames_at_another_rate_share_only_the_blocks_before_them():
    def hashes(positions_per_frame):
        tiles = tuple(Tile.of({"pixels": [i]}, 16) for i in range(2))
        positions = np.indices((2, 4, 4)).reshape(3, -1) * [[positions_per_frame], [1], [1]]
        clip = PreparedImage("", tiles, positions)
        return Prompt((0,) * 64, (clip,), (np.arange(16, 48),)).block_hashes

    assert hashes(2) == hashes(2)
    assert [a == b for a, b in zip(hashes(2), hashes(3), strict=True)] == [True, True, False, False]
    assert hashes(2)[0] == Prompt((0,) * 16).block_hashes[0]
