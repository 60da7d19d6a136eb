"""The other targets, on the emulator."""

import pytest
import warpsmith
from warpsmith import moe


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "gfx942", "gfx950"])
def test_a_checkpoints_layer_runs_on_each_target(torch, cpu, fp8, calc_diff, target):
    warpsmith.emulate(target)
    pairs = [fp8.quantize(torch.randn(4, *shape) / 16) for shape in [(128, 256)] * 2 + [(256, 128)]]
    x, ids, weights = torch.randn(9, 256).bfloat16(), torch.randint(4, (9, 1)), torch.rand(9, 1)
    gate, up, down = (fp8.dequantize(pair)[ids[:, 0]] for pair in pairs)
    column = x.float()[..., None]
    expected = weights * (down @ (torch.nn.functional.silu(gate @ column) * (up @ column)))[..., 0]

    if target == "gfx942":
        with pytest.raises(ValueError, match="^experts.gate: .* `to_fnuz` converts it"):
            moe.Layer(moe.Mlp(*pairs))(x, ids, weights)
        pairs = [warpsmith.to_fnuz(pair) for pair in pairs]
    assert calc_diff(moe.Layer(moe.Mlp(*pairs))(x, ids, weights), expected, -1).max() < 0.003


def test_conversion_keeps_the_value_of_all_256_codes(torch, cpu):
    source = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(2, 128)
    values, scale = warpsmith.to_fnuz((source, torch.tensor(3.0)))
    got, expected = values.float() * scale, source.float() * 3
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("target", "name"), [("gfx942", "e4m3fnuz"), ("gfx950", "e4m3fn"), ("sm_90a", "e4m3fn")]
)
def test_quantising_gives_pytorchs_code_for_every_value(torch, cpu, target, name):
    warpsmith.emulate(target)
    dtype = getattr(torch, f"float8_{name}")
    x = torch.arange(256, dtype=torch.uint8).view(dtype).float().view(2, 128)
    # Each row holds the largest value, so its scale is 1. A tiny negative must not become NaN.
    x = torch.cat([x, x[:1].where(x[:1] > 100, -1e-9)])
    values, scales = warpsmith.quantize(x)
    assert values.dtype == dtype and (scales - 1).abs().max() < 1e-6
    torch.testing.assert_close(values.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
