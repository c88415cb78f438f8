"""Mends the refusals of a backend that another try can get past."""

from pinfold.backends import faults
from pinfold.core.errors import UpstreamError
from pinfold.core.threads import compute
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import PromptSizes

MOST_OVERFLOWS = 4


async def recover(
    error: UpstreamError, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes, fitter: PromptFitter
) -> str:
    """Changes what the next try will send, and returns the cause for the log. Raises a refusal that it cannot mend."""
    cause = await _change_prompt(error, prompt, setup, sizes, fitter) if setup.applies else None
    cause = cause or await compute(setup.heavy, fitter.builder.sender.mend, error, prompt.outgoing, prompt.encoded)
    if not cause:
        raise error
    return cause


async def _change_prompt(
    error: UpstreamError, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes, fitter: PromptFitter
) -> str | None:
    if prompt.tools and not setup.request.chat.tools.names and faults.refuses_tools(error):
        fitter.policy.withdraw_tools()
        return "the backend cannot parse tool calls"
    known = setup.cache.limits.get((setup.model.name, "media"))
    if (most := faults.media_limit(error)) and (known is None or most < known):
        setup.cache.limits[setup.model.name, "media"] = most
        return "the prompt has too many images"
    if (overflow := faults.overflow(error)) and not faults.output_cap(error, prompt.encoded.body.raw):
        await _shrink(overflow, prompt, setup, sizes)
        return "the prompt is too long"
    if faults.has_too_many_bytes(error) and fitter.limit_media_bytes():
        return "the prompt's images have too many bytes"
    return None


async def _shrink(overflow: faults.Overflow, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes) -> None:
    model, headers = setup.model, setup.request.headers
    if sizes.overflows == MOST_OVERFLOWS:
        raise sizes.refused_throughout()
    if overflow.window and overflow.window < sizes.window:
        reported = await model.recheck_window(headers)
        if not reported or reported > overflow.window:
            # Only this conversation takes a refusal's word for it. The others go by what the backend reports.
            setup.cache.limits[model.name, "window"] = overflow.window
    sizes.refused(overflow, await model.count(prompt.encoded, headers))
