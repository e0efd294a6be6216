# Copy to .github/workflows/baseline.yml, and replace `uses: ./` with OWNER/segguard@REF.
# It checks main's model, and keeps the report as the artifact that review.yml compares with.
name: Robustness baseline

on:
  push:
    branches: [main]
  schedule:
    - cron: "0 3 1 * *" # artifacts expire, so make a fresh one each month
  workflow_dispatch:

permissions:
  contents: read

jobs:
  baseline:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - name: Add the model to the artifact, so that a review scores both models on the same perturbations
        run: mkdir -p segguard-baseline && cp checkpoints/latest.pth segguard-baseline/
      - uses: ./
        with:
          model: checkpoints/latest.pth
          policy: policy.yaml
          data: ${{ vars.GATE_DATA }}
          first-baseline: true
          name: segguard-baseline
