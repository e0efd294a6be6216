name: segguard
description: Attack a segmentation model under a policy, and fail the job on a breached threshold.
branding: {icon: shield, color: red}

inputs:
  model:
    description: The checkpoint, exported model or MLflow URI.
    required: true
  policy:
    description: The policy file, or the name of a shipped one.
    required: true
  data:
    description: The data directory, instead of the policy's data.root.
  set:
    description: Policy values to replace, as KEY=VALUE, one per line.
  config:
    description: An mmseg config, for a checkpoint that lacks its own.
  device:
    description: cuda, cpu or auto. The default fails at once on a runner whose GPU is missing.
    default: cuda
  devices:
    description: How many GPUs to use.
    default: "1"
  baseline:
    description: The model, output directory or MLflow run that regression rules compare with.
  first-baseline:
    description: Skip the max_regression rules, to create the report that later runs compare with (true or false).
    default: "false"
  transfer-from:
    description: Output directories or MLflow runs whose perturbations are tried on this model, one per line.
  import:
    description: Modules that register custom mmseg modules, one per line.
  trust-code:
    description: Let the checkpoint and its config execute code (true or false).
    default: "false"
  fail-fast:
    description: Stop as soon as a breach is certain (true or false).
    default: "false"
  max-minutes:
    description: Stop after this many minutes, with the verdict error unless a breach is proven. A rerun resumes.
  name:
    description: Names the output directory, the artifact, the resume cache and the comment. Give each use in a workflow its own.
    default: segguard-report
  comment:
    description: Keep one updated comment on the pull request (true or false). It needs the pull-requests write permission.
    default: "true"
  github-token:
    description: The token that writes the comment.
    default: ${{ github.token }}

outputs:
  verdict:
    description: pass, fail or error.
    value: ${{ steps.check.outputs.verdict || 'error' }}
  robust-miou:
    description: The lowest worst-case mIoU of the sparse scenarios that ran.
    value: ${{ steps.check.outputs.robust-miou }}
  report:
    description: The path of report.json.
    value: ${{ steps.check.outputs.report }}

runs:
  using: composite
  steps:
    - name: Inspect the job
      id: job
      shell: bash
      env:
        SEGGUARD_OUTPUT: ${{ inputs.name }}
      run: |
        # The job's own environment is used if it has segguard, so that custom models import.
        if python3 -c 'import importlib.metadata as m; m.version("segguard")' 2>/dev/null; then
          echo "has-segguard=true" >>"$GITHUB_OUTPUT"
        fi
        # Artifact names and cache keys reject these characters, which a path can contain.
        path=${SEGGUARD_OUTPUT#./}
        echo "artifact=$(printf %s "${path%/}" | tr '/\\:*?"<>|,\r\n' -)" >>"$GITHUB_OUTPUT"

    - name: Set up Python
      id: python
      if: steps.job.outputs.has-segguard != 'true'
      uses: actions/setup-python@v7
      with:
        python-version: "3.14"
        update-environment: false # the job's later steps keep their Python

    - name: Restore the results of an earlier attempt
      uses: actions/cache/restore@v5
      with:
        path: ${{ inputs.name }}/results
        key: ${{ steps.job.outputs.artifact }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.job.outputs.artifact }}-${{ github.run_id }}-

    - name: Check the model
      id: check
      shell: bash
      env:
        SEGGUARD_MODEL: ${{ inputs.model }}
        SEGGUARD_POLICY: ${{ inputs.policy }}
        SEGGUARD_DATA: ${{ inputs.data }}
        SEGGUARD_SET: ${{ inputs.set }}
        SEGGUARD_CONFIG: ${{ inputs.config }}
        SEGGUARD_DEVICE: ${{ inputs.device }}
        SEGGUARD_DEVICES: ${{ inputs.devices }}
        SEGGUARD_BASELINE: ${{ inputs.baseline }}
        SEGGUARD_FIRST_BASELINE: ${{ inputs.first-baseline }}
        SEGGUARD_TRANSFER_FROM: ${{ inputs.transfer-from }}
        SEGGUARD_IMPORT: ${{ inputs.import }}
        SEGGUARD_TRUST_CODE: ${{ inputs.trust-code }}
        SEGGUARD_FAIL_FAST: ${{ inputs.fail-fast }}
        SEGGUARD_MAX_MINUTES: ${{ inputs.max-minutes }}
        SEGGUARD_OUTPUT: ${{ inputs.name }}
        SEGGUARD_COMMENT: ${{ inputs.comment }}
        SEGGUARD_GITHUB_TOKEN: ${{ inputs.github-token }}
        SEGGUARD_SETUP_PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        python=python3
        if [ -n "$SEGGUARD_SETUP_PYTHON" ]; then
          # On a self-hosted runner, setup-python's build needs this to find libpython.
          export LD_LIBRARY_PATH="${SEGGUARD_SETUP_PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
          runtime=onnx
          case "$SEGGUARD_DEVICE" in
            cuda*) runtime=onnx-gpu ;;
            auto | "") if nvidia-smi -L >/dev/null 2>&1; then runtime=onnx-gpu; fi ;;
          esac
          # ONNX Runtime's two builds cannot share an environment.
          venv="$RUNNER_TEMP/segguard-$runtime"
          SEGGUARD_GITHUB_TOKEN="" PYTHON="$SEGGUARD_SETUP_PYTHON" VENV="$venv" \
            "$GITHUB_ACTION_PATH/scripts/setup" "$runtime" transformers || exit 3
          python="$venv/bin/python"
        fi
        exec "$python" -m segguard.github

    - name: Save the finished results for a re-run
      if: always() && steps.check.outputs.verdict != 'pass'
      uses: actions/cache/save@v5
      with:
        path: ${{ inputs.name }}/results
        key: ${{ steps.job.outputs.artifact }}-${{ github.run_id }}-${{ github.run_attempt }}

    - name: Upload the report
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.job.outputs.artifact }}
        path: ${{ inputs.name }}
        overwrite: true
