from pathlib import Path

import torch
import warpsmith

SCALE = warpsmith.Kernel(Path(__file__).with_name("scale.cu"))


def test_scale(warpsmith_device: torch.device) -> None:
    x = torch.randn(1000, device=warpsmith_device)
    out = torch.full_like(x, torch.nan)
    SCALE[4](x, out, 3.0, BLOCK=256)
    torch.testing.assert_close(out, 3 * x)
