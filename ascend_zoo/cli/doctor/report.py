"""What doctor found: lines for a person as they come, and JSON for a script or a bug report."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TextIO

Part = Literal["host", "launch", "operators"]
Level = Literal["ok", "note", "warning", "failure"]

RELEVANT = ("ASCEND_", "ACL_", "HCCL_", "GLOO_", "VLLM_", "PYTORCH_", "TORCH_DEVICE", "TASK_QUEUE", "OMP_")
SECRET = re.compile(r"api[-_]key|hf[-_]token|[-_]token$|secret|password", re.IGNORECASE)
HIDDEN = "<hidden>"


@dataclass
class Finding:
    part: Part
    subject: str
    level: Level
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        width = 35 if self.part == "operators" else 14
        line = f"  {self.level:<8}{self.subject:<{width}} {self.text}"
        return line + f"\n  {'':<8}{'remedy':<{width}} {self.remedy}" * bool(self.remedy)


@dataclass
class Report:
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)  # bytes of the fullest device, and cache tokens
    operators: list[dict[str, Any]] = field(default_factory=list)  # each call that was compared
    output: TextIO | None = None

    @classmethod
    def begin(cls, argv: Sequence[str], output: TextIO | None) -> "Report":
        environment = {
            name: HIDDEN if SECRET.search(name) else value
            for name, value in sorted(os.environ.items())
            if name.startswith(RELEVANT)
        }
        return cls(without_secrets(argv), environment, output=output)

    def add(self, finding: Finding) -> None:
        if self.output:
            if not self.findings or self.findings[-1].part != finding.part:
                print(finding.part.capitalize(), file=self.output)
            print(finding, file=self.output)
        self.findings.append(finding)

    def ok(self, part: Part, subject: str, text: str) -> None:
        self.add(Finding(part, subject, "ok", text))

    def note(self, part: Part, subject: str, text: str) -> None:
        self.add(Finding(part, subject, "note", text))

    def warn(self, part: Part, subject: str, text: str, remedy: str) -> None:
        self.add(Finding(part, subject, "warning", text, remedy))

    def fail(self, part: Part, subject: str, text: str, remedy: str) -> None:
        self.add(Finding(part, subject, "failure", text, remedy))

    @property
    def passed(self) -> bool:
        return all(finding.level != "failure" for finding in self.findings)

    def verdict(self, launched: bool) -> str:
        subject = "The launch" if launched else "This host"
        return f"{subject} should work." if self.passed else f"{subject} will not work as it is."

    def as_json(self) -> str:
        content = {
            "passed": self.passed,
            "command": self.command,
            "environment": self.environment,
            "findings": [asdict(finding) for finding in self.findings],
            "memory": self.memory,
            "operators": self.operators,
        }
        return json.dumps(content, indent=2, ensure_ascii=False)


def without_secrets(argv: Sequence[str]) -> list[str]:
    """Hide every value of a secret flag, up to the next flag, since --api-key takes several."""
    kept, hiding = [], False
    for word in argv:
        flag, equals, _ = word.partition("=")
        if word.startswith("--"):
            hiding = bool(SECRET.search(flag))
            kept.append(flag + equals + HIDDEN if hiding and equals else word)
        else:
            kept.append(HIDDEN if hiding else word)
    return kept
