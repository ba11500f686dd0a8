"""GridSample and Col2Im against PyTorch in float64, with one program for all sizes."""

import numpy as np
import pytest
import torch
from onnx_helpers import model_from, random
from torch.nn import functional

import tailfuse


def sampler(attributes):
    text = f"""(float[n,c,h,w] x, float[n,p,q,2] g) => (float[n,c,p,q] y)
        {{ y = GridSample<{attributes}>(x, g) }}"""
    return tailfuse.load(model_from(text, 20).SerializeToString())


def wide(array):
    return torch.from_numpy(array).double()


@pytest.mark.parametrize("aligns", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_grid_samples_as_in_pytorch(mode, padding, aligns):
    program = sampler(f'mode="{mode}", padding_mode="{padding}", align_corners={aligns}')
    generator = np.random.default_rng(0)
    for seed in range(6):
        n, c, h, w, p, q = generator.integers(1, 8, 6)
        x, grid = random(n, c, h, w, seed=seed), generator.uniform(-4, 4, (n, p, q, 2)).astype("f")
        name = mode if mode == "nearest" else f"bi{mode}"
        expected = functional.grid_sample(wide(x), wide(grid), name, padding, bool(aligns))
        np.testing.assert_allclose(program(x, grid), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0] * 4), ("border", [0, 7, 5, 7])])
def test_wild_coordinates_read_nothing_out_of_bounds(padding, expected):
    x = np.float32([5, 6, 7]).reshape(1, 1, 1, 3)
    grid = np.float32([[np.nan, 0], [np.inf, 0], [-np.inf, 0], [1e30, 0]]).reshape(1, 1, 4, 2)
    assert sampler(f'padding_mode="{padding}"')(x, grid).ravel().tolist() == expected


def test_a_grid_for_another_batch_is_an_error():
    text = "(float[2,1,3,3] x, float[1,3,3,2] g) => (float[2,1,3,3] y) { y = GridSample(x, g) }"
    with pytest.raises(tailfuse.Error, match=r"grid of shape \[1, 3, 3, 2\] does not suit"):
        tailfuse.load(model_from(text, 20).SerializeToString())(
            random(2, 1, 3, 3), random(1, 3, 3, 2)
        )


@pytest.mark.parametrize("seed", range(24))
def test_columns_fold_as_in_pytorch(seed):
    generator = np.random.default_rng(seed)
    image, block, pads = (generator.integers(*ends, 2) for ends in ((7, 12), (1, 4), (0, 3)))
    strides, dilations = generator.integers(1, 4, (2, 2)) if seed % 2 else (block, np.ones(2, int))
    text = f"""(float[n,c,l] x) => (float[n,d,h,w] y) {{ y = Col2Im<strides={strides.tolist()},
        dilations={dilations.tolist()}, pads={pads.tolist() * 2}>(x, image, block) }}"""
    program = tailfuse.load(model_from(text, image=image, block=block).SerializeToString())
    geometry = [each.tolist() for each in (block, dilations, pads, strides)]
    for batch in (2, 3):
        x = random(*functional.unfold(torch.zeros(batch, 3, *image), *geometry).shape, seed=seed)
        expected = functional.fold(wide(x), image.tolist(), *geometry)
        np.testing.assert_allclose(program(x), expected, 1e-4, 1e-4)
    with pytest.raises(tailfuse.Error, match="does not hold"):
        program(np.concatenate([x, x], 2))
