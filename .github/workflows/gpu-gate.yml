# An example to copy: the nightly gate on a self-hosted GPU runner that has the data.
# In your repository, replace `uses: ./` with OWNER/segguard@REF and add a schedule.
name: Robustness gate

on:
  workflow_dispatch:
    inputs:
      model:
        description: A checkpoint's path on the runner, or an MLflow URI
        required: true

permissions:
  contents: read

jobs:
  gate:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        env:
          MLFLOW_TRACKING_URI: ${{ vars.MLFLOW_TRACKING_URI }}
          MLFLOW_TRACKING_TOKEN: ${{ secrets.MLFLOW_TRACKING_TOKEN }}
        with:
          model: ${{ inputs.model }}
          policy: driving
          data: ${{ vars.CITYSCAPES }}
