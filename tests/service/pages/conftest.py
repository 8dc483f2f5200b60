"""One service with tokens on, and one Chromium, for all the tests of the pages."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from meshplan.service.db.connections import connect
from meshplan.service.db.tokens import Tokens
from meshplan.service.settings import Settings
from tests.service.desk import Desk
from tests.service.running import PATIENCE_S, Server

PATIENCE_MS = PATIENCE_S * 1000


class Site:
    """The service, which can be restarted."""

    def __init__(self, database):
        settings = Settings(database=database)
        self.desk = Desk(connect(settings), settings)
        self.token = Tokens(self.desk.engine).create("team")
        self._database, self._port = database, 0
        self.start()

    def stop(self):
        self.server.__exit__()

    def start(self):
        self.server = Server(self._database, port=self._port)
        self.server.http.headers["Authorization"] = f"Bearer {self.token}"
        self._port = self.server.port


@pytest.fixture(scope="module")
def site(databases):
    site = Site(databases.migrated("sqlite"))
    yield site
    site.stop()
    site.desk.engine.dispose()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run .ci/install-chromium.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser, site, request):
    """Signed in, with no way to another host. A try at one fails the test, as any error does."""
    url, faults = site.server.url, []
    page = browser.new_page(base_url=url, **getattr(request, "param", {}))
    page.set_default_timeout(PATIENCE_MS)

    def note(message):
        # The browser logs each refusal of the service's, and each call while it is away.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    page.on("console", note)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.route(
        lambda address: not address.startswith(url),
        lambda route: (faults.append(route.request.url), route.abort()),
    )
    page.goto("/")
    page.get_by_label("token").fill(site.token)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_selector("#ask")
    yield page
    page.close()
    assert faults == []
