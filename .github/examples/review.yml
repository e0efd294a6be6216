# Copy to .github/workflows/review.yml, and replace `uses: ./` with OWNER/segguard@REF.
# It gates a pull request against the newest passing run of baseline.yml. The runner needs the gh command.
name: Robustness review

on:
  pull_request:

permissions:
  actions: read # to download the baseline
  contents: read
  pull-requests: write # to keep the comment

concurrency: # so that an older commit's run cannot write the comment last
  group: robustness-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  review:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - name: Download main's baseline
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          # A fork's branch can be called main too, so runs for pull requests are skipped.
          run=$(gh run list --workflow baseline.yml --branch main --status success --json databaseId,event \
            --jq 'map(select(.event != "pull_request"))[0].databaseId // empty')
          gh run download "${run:?Run baseline.yml on main first.}" --name segguard-baseline --dir "$RUNNER_TEMP/baseline"
      - uses: ./
        with:
          model: checkpoints/latest.pth
          policy: policy.yaml
          data: ${{ vars.GATE_DATA }}
          baseline: ${{ runner.temp }}/baseline
          fail-fast: true
