# The SegPAR paper's protocol (arXiv 2608.11285) on ADE20K, with the switches of its authors' code.
#   segguard benchmark --model ckpt.pth --policy paper-ade20k
# For the paper's own images, add --set data.list=$SEGPAR/manifests/ade20k_200_manifest.txt, where
# $SEGPAR is the absolute path of a clone of KAU-QuantumAILab/SegPAR.
# It is for comparing with the paper, not for gating: it has no cap for each class, and a cohort holds all
# images in memory. The agent settings are the authors' for DeepLabV3; docs/attacks.md has the others.
version: 1
name: paper-ade20k
report_only: true

data:
  format: ade20k
  root: $ADE20K
  sample: 100
  background: wall # the authors skip class 0

critical_classes: [person]

scenarios:
  paper:
    budget: {sparsity: 0.05, class_sparsity: 1.0, class_area_source: prediction, queries: 1000}
    attacks:
      - {name: segpar, pool: all, pixels: box, box_rate: 0.0005, cohort: true, tolerance: 0.02, patience: 2}
      - {name: rfpar, view: 224, cohort: true, tolerance: 0.02, patience: 2}
      - {name: pgd0, iterations: 10, step: 40}
      - {name: spgd, loss: cross_entropy}
