"""DFlash, DFlash2, DSpark and LiLiCorr, from their checkpoints to native tensors."""
