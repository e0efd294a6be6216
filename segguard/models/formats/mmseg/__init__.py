"""MMSegmentation checkpoints and configs, 0.x and 1.x."""
