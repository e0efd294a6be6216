# For the lens figures in docs/results.md. Pass consecutive CamVid frames with --data.
version: 1
name: lens
data: {format: folder, ignore_index: 11, sequence_pattern: '^([^_]+)_'}
critical_classes: [car, pedestrian]
scenarios:
  lens:
    budget: {corruptions: [rain_drops, lens_soiling, condensation, dead_pixels], severity: [1, 2, 3, 4, 5]}
    thresholds:
      min_robust_miou: 0.3
      classes:
        car: {max_consecutive_missed_frames: 4}
