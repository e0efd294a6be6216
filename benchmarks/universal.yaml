# For the universal figures in docs/results.md. --data has images/ and labels/, each with train/ and test/.
version: 1
name: universal
report_only: true
data: {format: folder, ignore_index: 11, sequence_pattern: '^(train|test)/'}
scenarios:
  linf_100: {budget: {epsilon: 8, queries: 100, universal: true}}
  linf_400: {budget: {epsilon: 8, queries: 400, universal: true}}
  sparse_100: {budget: {sparsity: 0.005, queries: 100, universal: true}}
  sparse_400: {budget: {sparsity: 0.005, queries: 400, universal: true}}
