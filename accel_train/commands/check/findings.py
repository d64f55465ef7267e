from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAULT", "unknown"]
    topic: str
    text: str
    fix: str = ""
