"""How much a request may recall. Room follows need: the surer the request and the stronger its match, the more."""

from typing import NamedTuple

from pinfold.compiler.retrieval.query.intent import Intent


class Reach(NamedTuple):
    """A match's strength is the share of the request's weight that stands together in it, from 0 to about 1."""

    weak: float
    """Below this strength of the best match, nothing is recalled."""
    strong: float
    """From this strength on, the request gets all its tokens."""
    tokens: int
    floor: float
    """The share of the best passage's relevance that another must have."""
    typed: float
    """How much more a user's own words count than others'."""
    around: bool = True
    """Whether what the user said near a match comes too."""
    whole: bool = False
    """Whether the best matches come as whole messages with their answers, or only as their best sentences."""

    def room(self, strength: float) -> int:
        """The tokens that a best match of this strength is worth."""
        if strength >= self.strong:
            return self.tokens
        if strength < self.weak:
            return 0
        return max(int(self.tokens * (strength - self.weak) / (self.strong - self.weak)), _ONE_PASSAGE)


_ONE_PASSAGE = 250  # tokens

REACH = {
    # What the assistant said is long, and stands in one or two places.
    Intent.LOOKS_BACK: Reach(weak=0.1, strong=0.1, tokens=2800, floor=0.45, typed=1.2, whole=True),
    # What users say of themselves is short, scattered, and seldom in the question's words.
    Intent.ABOUT_SELF: Reach(weak=0.02, strong=0.02, tokens=5500, floor=0.08, typed=3),
    Intent.PERSONAL: Reach(weak=0.15, strong=0.3, tokens=1100, floor=0.2, typed=3),
    Intent.WHAT_HAPPENED: Reach(weak=0.2, strong=0.6, tokens=2000, floor=0.2, typed=2),
    Intent.ASKS: Reach(weak=0.45, strong=0.9, tokens=1800, floor=0.3, typed=1.5),
    Intent.OTHER: Reach(weak=0.42, strong=0.9, tokens=700, floor=0.7, typed=1.2, around=False),
}
