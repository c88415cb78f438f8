"""A named set of settings, including the policy."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfold.core.prices import CACHE_SECONDS

PolicyName = Literal[
    "default", "handover", "agentic", "guided", "editor", "selfcompact", "budgeted", "routed", "learned"
]


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Literal["apply", "observe", "off"] = "apply"
    policy: PolicyName = "default"
    budget: int | None = Field(default=None, gt=0, description="A prompt ceiling below the window, in tokens.")
    reply_tokens: int = Field(
        default=4096, gt=0, description="Room for a reply of unstated length, up to a quarter window."
    )
    cache_seconds: int = Field(
        default=CACHE_SECONDS,
        ge=0,
        description="How long the backend caches a prompt, unless a request asks for longer.",
    )

    tag_pins: bool = True
    tag_share: float = Field(default=0.25, gt=0, le=0.5)
    detect_pins: bool = True
    detect_share: float = Field(default=0.1, gt=0, le=0.5)
    extract_rules: bool = Field(default=False, description="Also ask a model for quotations of standing rules.")

    recall: bool = True
    proxy_tools: bool = True
    defer_tools: bool = Field(
        default=False, description="Send a short list of the client's tools, and let the model load those it needs."
    )
    max_rounds: int = Field(default=8, ge=1, le=200, description="Upstream calls in a turn; the last must answer.")
    summarize: bool = False
    side_model: str | None = Field(
        default=None, description="The model for summaries and extraction; else the served one."
    )

    steering: str = Field(default="", description="For `editor`: advice to the model, in plain words.")
    one_call: bool = Field(default=False, description="For `editor`: at most one tool call in a reply.")
    weights: Path | None = Field(default=None, description="For `learned`: a file from `pinfold train policy`.")


PROFILES = {
    "default": Profile(),
    "off": Profile(mode="off"),
    "observe": Profile(mode="observe"),
    "handover": Profile(policy="handover"),
    "agentic": Profile(policy="agentic", max_rounds=32),
    "guided": Profile(policy="guided", max_rounds=96),
    "editor": Profile(policy="editor", max_rounds=16),
    "selfcompact": Profile(policy="selfcompact"),
    "budgeted": Profile(policy="budgeted"),
    "routed": Profile(policy="routed"),
    "learned": Profile(policy="learned"),
}
