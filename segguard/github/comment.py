"""One comment on the pull request, which each run of the Action replaces."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from segguard.utils.files import hash_values
from segguard.utils.provenance import get_ci_url

MAX_SUMMARY_BYTES = 60_000  # a comment is limited to 64 KB, including the marker and the last line
PAGE_SIZE = 100
TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class _Api:
    token: str = field(repr=False)

    def call(self, method: str, path: str, body: str | None = None) -> Any:
        content = None if body is None else json.dumps({"body": body}).encode()
        headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
        request = Request(os.environ["GITHUB_API_URL"] + path, content, headers, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def list_all(self, path: str) -> Iterator[Any]:
        for page_number in itertools.count(1):
            page = self.call("GET", f"{path}?per_page={PAGE_SIZE}&page={page_number}")
            yield from page
            if len(page) < PAGE_SIZE:
                return

    def is_own_comment(self, comment: Any) -> bool:
        """Anyone can copy the marker, and could then edit the verdict in their own comment."""
        author = comment["user"]["login"]
        if author.endswith("[bot]"):
            return True
        try:
            return bool(author == self.call("GET", "/user")["login"])
        except HTTPError:  # a workflow's token has no user
            return False


def upsert_comment(summary: str, name: str, token: str) -> None:
    """Write or replace the comment of the gate called `name`. Outside a pull request, do nothing."""
    event = os.environ.get("GITHUB_EVENT_PATH")
    pull_request = json.loads(Path(event).read_bytes()).get("pull_request") if event else None
    if not pull_request:
        return
    marker = f"<!-- segguard {hash_values(os.environ.get('GITHUB_WORKFLOW'), name)[:16]} -->"
    origin = f"Commit {pull_request['head']['sha']}. The whole report is an artifact of [this run]({get_ci_url()})."
    body = "\n\n".join([marker, _escape_mentions(summary), origin])

    api, issues = _Api(token), f"/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
    comments = f"{issues}/{pull_request['number']}/comments"
    for comment in api.list_all(comments):
        if comment["body"].startswith(marker) and api.is_own_comment(comment):
            api.call("PATCH", f"{issues}/comments/{comment['id']}", body)
            return
    api.call("POST", comments, body)


def _escape_mentions(summary: str) -> str:
    """GitHub notifies an @name even when it is escaped, but not one in full width."""
    return summary.replace("\\@", "\N{FULLWIDTH COMMERCIAL AT}")
