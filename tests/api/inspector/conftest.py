import pytest

from tests.support.needs import program
from tests.support.rig import ADMIN_KEY


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    path = program("chromium", "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, serve):
    """Fails its test on a script error, a breach of the content security policy, or a request to another host.

    It asks for `serve` so that it is closed before the gateways that a live page goes on calling.
    """
    faults = []
    with browser.new_context(extra_http_headers={"authorization": f"Bearer {ADMIN_KEY}"}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        yield page
    assert not faults
