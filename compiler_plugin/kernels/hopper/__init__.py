"""The warp-specialised kernel for chips with TMA and wgmma."""
