"""Tells what a person typed from what an agent harness sent in the user role."""

import re

_OBSERVATION = re.compile(r"\s*(?:<(?:returncode|output|tool_response|tool_result)\b|observation:)", re.I)


def is_observation(text: str) -> bool:
    return bool(_OBSERVATION.match(text))
