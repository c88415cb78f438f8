"""The patterns by which rules are known.

English patterns see a sentence as `words.normalise` leaves it: lower case, one space around every word and mark,
contractions in one spelling, and `_` for inline code or a quotation. A gap is always bounded, to keep matching linear.
"""
