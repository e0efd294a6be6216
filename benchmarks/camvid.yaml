# For the CamVid figures in docs/: 11 classes, with 11 as void. Pass the frames with --data.
version: 1
name: camvid
report_only: true
data: {format: folder, ignore_index: 11}
critical_classes: [pedestrian, bicyclist, traffic sign]
scenarios:
  sparse:
    budget: {sparsity: 0.02, queries: 1000}
    attacks:
      - {name: pointwise, label: pointwise at two ratios, success_ratio: [0.1, 0.3]}
      - {name: sparse_evo, label: sparse_evo at two ratios, success_ratio: [0.1, 0.3]}
