# For the ESPNet figures in docs/results.md: the published Cityscapes weights of sacmehta/ESPNet, on its two images.
version: 1
name: espnet
report_only: true
model:
  factory: Model:ESPNet
  factory_kwargs: {classes: 20, p: 2, q: 8}
  classes: [road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation, terrain, sky,
            person, rider, car, truck, bus, train, motorcycle, bicycle, unlabeled]
  channels: bgr
  mean: [0.28389, 0.32513, 0.28690]
  std: [45.319, 46.153, 44.915]  # ESPNet divides by 255 again after it has normalized
  size: [512, 1024]
data: {images: ., ground_truth: prediction}
critical_classes: [person, car]
scenarios:
  sparse:
    budget: {sparsity: 0.01, queries: 50}
    attacks: [noise, segpar, weave, auto]
    score_at: []
