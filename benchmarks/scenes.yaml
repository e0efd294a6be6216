# For the figures in docs/ on generated street scenes. Pass the scenes with --data.
version: 1
name: scenes
report_only: true
critical_classes: [person, traffic sign]
scenarios:
  sparse:
    budget: {sparsity: 0.05, queries: 1000}
    attacks: [weave]
