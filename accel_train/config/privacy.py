"""What is kept out of a run's files.

No file holds a credential. Those that are made to be shared (weights, reports, trackers) also hold no bulk data, and
no path that leads out of the project.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

HIDDEN, PRIVATE = "<hidden>", "<private>"
MOST_STORED_CHARACTERS, MOST_SHARED_CHARACTERS, MOST_SHARED_ENTRIES = 200_000, 1000, 16

SECRET_WORD = re.compile(
    r"\w*pass(word|wd|phrase)s?|pwd|secrets?|credentials?|creds|authori[sz]ation|cookies?|bearer|webhook|"
    r"(api|access|auth|private|secret)(key|token)s?"
)
KEY_WORD = re.compile(r"tokens?|keys?|auth|pat|pass|sig|signature|dsn")
"""As the last word of a name, these may be a credential, or as harmless as `eos_token` and `label_key`."""
SERVICE = re.compile(
    r"api|access|auth|oauth|private|session|refresh|account|client|licen[sc]e|signing|encryption|ssh|sas|db|"
    r"hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|github|gitlab|gh|aws|s3|azure|gcp|slack|kaggle"
)
PLAIN_WORD = re.compile(r"[a-z_./ -]{0,24}\d{0,2}|[A-Z_]{1,12}|[A-Z][a-z]+|.{0,4}|\W*[<\[].{1,30}[>\]]\W*", re.S)
RANDOM_WORD = re.compile(r"(?=[^\W_]{8})[A-Za-z]*\d+[A-Za-z]+\d|(?=[A-Za-z]*\d)[^\W_]{16}|[^\W_]{32}|[\w+/]{8}==?$")
"""Unlike the name of a column or a layer."""
KNOWN_FORM = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|xox[abpr]-[\w-]{10,}|"
    r"(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)|(?<=\bBearer )[\w.~+/=-]{6,}|"
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*|(?<=hooks\.slack\.com/)\S+"
)
USER_IN_URL = re.compile(r"(?<=://)(?!git@)(?:[^/\s@:]+:(?!\d+/)\S+|[^/\s]+)(?=@)")
QUERY_IN_URL = re.compile(r"(\w://[^\s?]+\?)([^\s'\"]+)")
SIGNS_A_URL = re.compile(r"(sig|token|key|credential|secret|pass|auth|jwt|policy|code)[\w-]*=", re.I)
ASSIGNMENT = re.compile(r"""([\w.-]+)(["']?(?:=|: ?))("[^"]*"|'[^']*'|[^\s,;&{}]+)""")
OPTION = re.compile(r"""(?<![\w-])(--[\w.-]+)( +)("[^"]*"|'[^']*'|[^\s'"-][^\s'"]*)""")
PATH_IN_TEXT = re.compile(r"""(?:(?<![\w/.<>~-])|(?<=file://))(?:~[\w-]*|\.\.|/[^\s/'",;=()]+)(?:/[^\s/'",;=()]+)+""")


class HiddenFields(TypedDict):
    """Tells whether the value of each hidden setting is the same, and not what it is."""

    salt: str
    hashes: dict[str, str]


def is_secret(name: str, value: str) -> bool:
    """By the setting's name and, where that leaves it open, by whether the value reads like a word."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[2]).lower())
    if not (words and value):
        return False
    if any(SECRET_WORD.fullmatch(word) for word in words) or words in (["token"], ["auth"]):
        return True
    if not KEY_WORD.fullmatch(words[-1]):
        return False
    if any(SERVICE.fullmatch(word) for word in words[:-1]):
        return True
    return bool(RANDOM_WORD.search(value) if words[-1].startswith("key") else not PLAIN_WORD.fullmatch(value))


def without_credentials(text: str, known: Iterable[str] = ()) -> str:
    """Any text, like a URL, a command or a traceback. `known` are the values that the run's settings hide."""

    def assignment(match: re.Match[str]) -> str:
        name, sign, value = match.groups()
        if is_secret(name, value.strip("\"'")):
            return f"{name}{sign}{HIDDEN}"
        return name + sign + ASSIGNMENT.sub(assignment, value) if len(value) < 1000 else match[0]

    return ASSIGNMENT.sub(assignment, OPTION.sub(assignment, without_known_credentials(text, known)))


def without_known_credentials(text: str, known: Iterable[str]) -> str:
    """Only what cannot be anything else, for text that must otherwise stay as it is."""
    text = USER_IN_URL.sub(HIDDEN, KNOWN_FORM.sub(HIDDEN, text))
    text = QUERY_IN_URL.sub(lambda match: match[1] + HIDDEN if SIGNS_A_URL.search(match[2]) else match[0], text)
    for value in known:
        text = text.replace(value, HIDDEN)
    return text


def hide(value: Any, path: str, hidden: dict[str, Any]) -> Any:
    """Plain settings as a run stores them. `hidden` gets the true value of each that is hidden, by its dotted path."""
    if isinstance(value, dict) and not (path.startswith("task.") and _size(value) > MOST_STORED_CHARACTERS):
        return {key: hide(item, f"{path}.{key}".lstrip("."), hidden) for key, item in value.items()}
    shown = HIDDEN if _size(value) > MOST_STORED_CHARACTERS else _hidden(value, path.split("."))
    if shown != value and HIDDEN in str(shown):
        hidden[path] = value
    return shown


def _hidden(value: Any, names: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(item, [*names, key]) for key, item in value.items()}
    if isinstance(value, list):
        is_pair = len(value) == 2 and isinstance(value[0], str)  # like a header
        return [
            _hidden(item, [*names, before] if isinstance(before, str) and (is_pair or before[:2] == "--") else names)
            for before, item in itertools.pairwise([None, *value])
        ]
    if type(value) is int and "task" in names and SECRET_WORD.fullmatch(names[-1].rpartition("_")[2]):
        return HIDDEN
    if not isinstance(value, str):
        return value
    own_names = names[names.index("task") + 1 :] if "task" in names else names[-1:]
    is_header = any(name.endswith("headers") for name in own_names[:-1]) and not PLAIN_WORD.fullmatch(value)
    return HIDDEN if is_header or any(is_secret(name, value) for name in own_names) else without_credentials(value)


def credentials_in(hidden: Mapping[str, Any]) -> list[str]:
    """The hidden values that can be told apart wherever they turn up, the longest first."""
    texts = [value for value in hidden.values() if isinstance(value, str) and len(value) < MOST_STORED_CHARACTERS]
    # Of a URL, the patterns find just the secret part.
    whole = [text for text in texts if without_credentials(text) == text and not PLAIN_WORD.fullmatch(text)]
    return sorted(whole, key=len, reverse=True)


def hash_hidden(hidden: Mapping[str, Any], salt: str | None = None) -> HiddenFields:
    salt = salt or os.urandom(16).hex()

    def hashed(value: Any) -> str:  # slow on purpose, so that a password cannot be guessed from it
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
        return hashlib.pbkdf2_hmac("sha256", digest, salt.encode(), 100_000).hex()[:32]

    return {"salt": salt, "hashes": {path: hashed(value) for path, value in hidden.items()}}


def is_same_as_hidden(path: str, value: Any, stored: HiddenFields | None) -> bool:
    if not stored or path not in stored["hashes"]:
        return False
    return hash_hidden({path: value}, stored["salt"])["hashes"][path] == stored["hashes"][path]


def has_hidden(value: Any) -> bool:
    return HIDDEN in json.dumps(value, default=str)


def _size(value: Any) -> int:
    return len(json.dumps(value, default=str, ensure_ascii=False))


def for_sharing(value: Any, is_of_task: bool = False) -> Any:
    """Stored settings without private paths and bulk data."""
    if is_of_task and _is_bulk(value):
        return HIDDEN
    if isinstance(value, dict):
        return {
            _short_path(key): _shared_fields(item) if key == "task" else for_sharing(item, is_of_task)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [for_sharing(item) for item in value]
    return without_private_paths(value) if isinstance(value, str) else value


def _shared_fields(task: Any) -> Any:
    return {name: for_sharing(value, True) for name, value in task.items()} if isinstance(task, dict) else task


def _is_bulk(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    records = sum(isinstance(item, dict | list) for item in items)
    return _size(value) > MOST_SHARED_CHARACTERS or records > MOST_SHARED_ENTRIES


def info_for_sharing(value: Any) -> Any:
    """`Data.info`, which a model is rebuilt from. A vocabulary may hold anything, so only real paths are shortened."""
    if isinstance(value, dict):
        shared: dict[str, Any] = {}
        for key, item in value.items():
            short = info_for_sharing(key)
            shared[f"{short} ({len(shared)})" if short in shared else short] = info_for_sharing(item)
        return shared
    if isinstance(value, list):
        return [info_for_sharing(item) for item in value]
    is_path = isinstance(value, str) and _short_path(value) != value and os.path.exists(os.path.expanduser(value))
    return _short_path(value) if is_path else value


def without_private_paths(text: str) -> str:
    if "\n" not in text and _short_path(text) != text:
        return _short_path(text)
    return PATH_IN_TEXT.sub(lambda match: _short_path(match[0]), text)


def _short_path(text: str) -> str:
    """An absolute path, or one that leads upwards, keeps its last part only."""
    path = PurePosixPath(text)
    if not (re.match(r"/[^/]+/+[^/]|~[\w-]*/|\.\./", text) and path.name):
        return text
    return PRIVATE if path.name == Path.home().name else f"{PRIVATE}/{path.name}"


def restored(shared: Any, whole: Any) -> Any:
    """What was shared, with each value that it hides or shortens taken from the run's own files."""
    if isinstance(shared, dict) and isinstance(whole, dict) and shared != info_for_sharing(whole):
        keys = {_short_path(key): key for key in whole}
        return {keys.get(key, key): restored(item, whole.get(keys.get(key))) for key, item in shared.items()}
    is_cut_from_it = shared in (for_sharing(whole, True), for_sharing(whole), info_for_sharing(whole))
    return whole if is_cut_from_it else shared
