"""Sanitizing the text that leaves the program: credentials are masked, and CI log commands are escaped.

Text leaves in three ways, and each applies `redact`: the console streams (here), exceptions (`errors.py`) and the
report, from which every output file and MLflow value is built. Other code calls `redact` only before it truncates or
escapes text.

GitHub executes a log line that starts with `::`, and it, Azure and TeamCity execute `##[`, `##vso[` and similar
anywhere in a line. Wrapping can move any word to the start of a line, so commands are escaped last, in the stream.
"""

import base64
import functools
import html
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast
from urllib.parse import unquote

MASK = "***"
MODEL_TOKEN_VARIABLE = "SEGGUARD_MODEL_TOKEN"  # contains a served model's bearer token
# A shorter part of a URL, such as the value in `?version=2`, is masked inside the URL only.
MIN_SECRET_LENGTH = 6
_SECRET_VARIABLES = (
    *("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "HF_TOKEN"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", MODEL_TOKEN_VARIABLE),
)
_URL_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
# `Path` collapses `://` to `:/`. MLflow's `models:/NAME@ALIAS` and `runs:/ID` contain no credentials.
_SCHEME_END = r"(?:://|(?<=\w\w)(?<!models)(?<!runs):/)"
_USER_INFO = re.compile(rf"({_SCHEME_END})\S+@")
_QUERY = re.compile(rf"((?:{_SCHEME_END}|url: )[^\s?]*\?)[^\s'\"\x1b]+")
_CI_COMMAND_PREFIX = re.compile(r"(?:^|[\r\n])[^\S\r\n]*:(?=:)|##\w*(?=\[)")  # without its last character

_registered_secrets: set[str] = set()


@contextmanager
def escape_console_output() -> Iterator[None]:
    """Sanitize stdout and stderr inside the block: libraries' warnings and tracebacks quote users' text too."""
    with redirect_stdout(create_escaping_stream(sys.stdout)), redirect_stderr(create_escaping_stream(sys.stderr)):
        yield


def create_escaping_stream(stream: TextIO) -> TextIO:
    return cast(TextIO, _EscapingStream(stream))


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._current_line = ""  # the part that is already written, as a command may span two writes

    def write(self, text: str) -> int:
        escaped = escape_ci_commands(self._current_line + redact(text))
        self._stream.write(escaped[len(self._current_line) :])
        self._current_line = escaped[max(escaped.rfind("\n"), escaped.rfind("\r")) + 1 :]
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def escape_ci_commands(text: str) -> str:
    """Insert a backslash into the prefix of each CI log command."""
    return _CI_COMMAND_PREFIX.sub(r"\g<0>\\", text)


def escape_control_characters(text: str) -> str:
    """Escape line breaks and control characters, which terminals, XML and CI logs would interpret."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def read_secret(variable: str) -> str:
    """Return a variable's value without the whitespace and prefix that are often pasted with a token."""
    return os.environ.get(variable, "").strip().removeprefix("Bearer ")


def is_url(text: str) -> bool:
    return re.match(rf"[A-Za-z][\w+.-]*{_SCHEME_END}", text) is not None


def register_credentials(*arguments: object) -> None:
    """Mask the credentials of each URL among `arguments` from now on, also where they are quoted without the URL."""
    for argument in arguments:
        if isinstance(argument, str | os.PathLike) and re.search(_SCHEME_END, str(argument)):
            _registered_secrets.update(_extract_credentials(str(argument)))


def redact(text: str) -> str:
    """Mask every known secret, in any common encoding, and the user information and query of every URL."""
    secrets = {*_registered_secrets, *filter(None, map(read_secret, _SECRET_VARIABLES))}
    for variable in _URL_VARIABLES:
        secrets.update(_extract_credentials(os.environ.get(variable, "")))
    for secret in sorted(secrets, key=len, reverse=True):  # one secret may contain another
        text = _compile_secret_pattern(secret).sub(MASK, text)
    return redact_urls(text)


def redact_urls(text: str) -> str:
    """Mask only inside URLs, so that a local path stays usable even if a password is a substring of it."""
    return _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(rf"\1{MASK}@", text))


def _extract_credentials(url: str) -> set[str]:
    """Return the user information, password and query values of `url`, which may lack its scheme."""
    address = re.sub(r"^[^@]*?:/+", "", url)
    user_info, _, location = address.rpartition("@")
    query_values = re.findall(r"[?&#](?:[^=&#]*=)?([^&#]+)", location)
    secrets = {user_info, user_info.partition(":")[2], *query_values}
    return {form for secret in secrets for form in (secret, unquote(secret)) if len(form) >= MIN_SECRET_LENGTH}


@functools.cache
def _compile_secret_pattern(secret: str) -> re.Pattern[str]:
    encodings = [secret, *(encoded for encoded in _encode_secret(secret) if len(encoded) >= MIN_SECRET_LENGTH)]
    return re.compile("|".join("".join(map(_build_character_pattern, encoded)) for encoded in encodings))


def _encode_secret(secret: str) -> Iterator[str]:
    """Yield `secret` in hexadecimal, and in Base64 at each of the three byte offsets within a longer message."""
    content = os.fsencode(secret)
    yield from (content.hex(), content.hex().upper())
    for offset in range(3):
        bit_start, bit_end = 8 * offset, 8 * (offset + len(content))
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            encoded = encode(bytes(offset) + content).decode()
            if offset == 0:
                yield encoded
            yield encoded[(bit_start + 5) // 6 : bit_end // 6]  # the characters that no adjacent byte affects


def _build_character_pattern(character: str) -> str:
    """Match `character` as it is, or escaped for a URL (once or more), JSON, Python or HTML."""
    code = ord(character)
    percent_encoded = "".join(f"%(?:25)*{byte:02x}" for byte in os.fsencode(character))
    escapes = [percent_encoded, rf"\\{{1,4}}[ux]0*{code:x}", f"&#0*{code};", f"&#x0*{code:x};"]
    if not character.isalnum():
        escapes += [re.escape(html.escape(character)), rf"\\{{1,4}}{re.escape(character)}"]
    if character == " ":
        escapes.append(r"\+")
    if character == "+":
        escapes.append(" ")  # a server that decodes it as a form value
    return f"(?:(?i:{'|'.join(dict.fromkeys(escapes))})|{re.escape(character)})"
