"""Reads the inspector's pages without a browser."""

import html
import re
from html.parser import HTMLParser


class _Part(HTMLParser):
    def __init__(self, id):
        super().__init__()
        self.id, self.tag, self.depth, self.start, self.end = id, None, 0, None, None

    def handle_starttag(self, tag, attributes):
        if self.start is None and ("id", self.id) in attributes:
            self.tag, self.start = tag, self.getpos()
        self.depth += tag == self.tag

    def handle_endtag(self, tag):
        self.depth -= tag == self.tag
        if tag == self.tag and not self.depth and not self.end:
            self.end = self.getpos()


def part(page, id):
    """The markup of the element with this id, or "" if there is none."""
    finder = _Part(id)
    finder.feed(page)
    if not finder.end:
        return ""
    lines = page.split("\n")
    start, end = (
        sum(len(line) + 1 for line in lines[: row - 1]) + column for row, column in (finder.start, finder.end)
    )
    return page[start:end]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def get(rig, path, **query):
    response = rig.http.get(f"/ui/{path}", params=query or None, follow_redirects=True)
    assert response.status_code == 200, words(response.text)
    return response.text
