"""The API in the test's own process, which starts in milliseconds."""

from starlette.testclient import TestClient

from meshplan.service.api.state import AppState
from meshplan.service.app import create_app
from meshplan.service.settings import Settings
from tests.service.desk import Desk


class Inside(TestClient):
    def __init__(self, database, is_exposed=False, **settings):
        self.service = AppState(Settings(database=database, **settings), is_exposed)
        self.desk = Desk(self.service.engine, self.service.settings)
        super().__init__(create_app(self.service), base_url="http://127.0.0.1:8000")

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.service.engine.dispose()

    def submit(self, graph, headers=None, **fields):
        body = {"graph": graph.model_dump(mode="json"), "devices": "h100:4"} | fields
        return self.post("/v1/jobs", json=body, headers=headers)
