"""A named set of settings, including the policy."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfold.core.prices import CACHE_SECONDS

PolicyName = Literal[
    "default", "handover", "agentic", "guided", "editor", "selfcompact", "budgeted", "routed", "learned", "economy"
]


Binding = Literal["all", "shell", "none"]


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Literal["apply", "observe", "off"] = Field(
        default="apply", description="`off` only forwards and logs. `observe` also logs what would be done."
    )
    policy: PolicyName = Field(default="default", description="Who proposes edits.")
    budget: int | None = Field(default=None, gt=0, description="A prompt ceiling below the window, in tokens.")
    reply_tokens: int = Field(
        default=4096, gt=0, description="Room for a reply of unstated length, up to a quarter window."
    )
    cache_seconds: int = Field(
        default=CACHE_SECONDS,
        ge=0,
        description="How long the backend caches a prompt, unless a request asks for longer.",
    )

    tag_pins: bool = Field(default=True, description="Pin what a user wraps in `<pin>` tags.")
    tag_share: float = Field(default=0.25, gt=0, le=0.5, description="Those pins' share of the budget.")
    detect_pins: bool = Field(default=True, description="Pin the standing rules that a user types.")
    detect_share: float = Field(default=0.5, gt=0, le=0.5, description="Those pins' share of the budget.")
    bind_rules: Binding = Field(
        default="shell",
        description="Which calls typed rules stop: `all`, those of `shell` and file tools, or `none`. In a run, `all`.",
    )
    extract_rules: bool = Field(default=False, description="Also ask a model for quotations of standing rules.")

    note: bool = Field(default=True, description="Have the model write a note for each fold.")
    recall: bool = Field(default=True, description="Bring back earlier text that a request points at.")
    proxy_tools: bool = Field(default=True, description="Give the model the proxy's tools.")
    defer_tools: bool = Field(
        default=False, description="Send a short list of the client's tools, and let the model load those it needs."
    )
    max_rounds: int = Field(default=8, ge=1, le=200, description="Upstream calls in a turn; the last must answer.")
    summarize: bool = Field(default=False, description="Have a model summarise what is about to be folded.")
    side_model: str | None = Field(
        default=None, description="The model for summaries and extraction; else the served one."
    )

    keep_tokens: int = Field(
        default=20_000, ge=500, description="For `economy`: what a fold keeps. Less is cheaper, and hides more."
    )
    steering: str = Field(default="", description="For `editor`: advice to the model, in plain words.")
    one_call: bool = Field(default=False, description="For `editor`: at most one tool call in a reply.")
    weights: Path | None = Field(default=None, description="For `learned`: a file from `pinfold train policy`.")


PROFILES = {
    "default": Profile(),
    "off": Profile(mode="off"),
    "observe": Profile(mode="observe"),
    "handover": Profile(policy="handover"),
    "agentic": Profile(policy="agentic", note=False, max_rounds=32),
    "guided": Profile(policy="guided", note=False, max_rounds=96),
    "editor": Profile(policy="editor", note=False, max_rounds=16),
    "selfcompact": Profile(policy="selfcompact", note=False),
    "budgeted": Profile(policy="budgeted", note=False),
    "routed": Profile(policy="routed", note=False),
    "learned": Profile(policy="learned"),
    "economy": Profile(policy="economy"),
}
