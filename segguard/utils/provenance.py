"""The git commit and the CI job from which a run was started."""

import os
import subprocess

_CI_URL_VARIABLES = ("CI_JOB_URL", "BUILD_URL", "CIRCLE_BUILD_URL", "BUILDKITE_BUILD_URL")


def get_git_commit() -> str | None:
    """Return HEAD of the working directory's repository, else the commit that GitHub Actions or GitLab CI gives."""
    command = ["git", "rev-parse", "--verify", "HEAD"]
    try:
        commit = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        commit = ""
    return commit or os.environ.get("GITHUB_SHA") or os.environ.get("CI_COMMIT_SHA")


def get_ci_url() -> str | None:
    server, repository, run_id = (os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID"))
    if server and repository and run_id:
        return f"{server}/{repository}/actions/runs/{run_id}"
    return next(filter(None, map(os.environ.get, _CI_URL_VARIABLES)), None)
