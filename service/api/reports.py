"""Reports of stored plans. A large plan takes seconds to read, so a process does it, once."""

from collections import OrderedDict
from functools import partial

from meshplan.report.page import report_page
from meshplan.schemas.plan import Plan
from meshplan.service.api.bodies import Bodies
from meshplan.service.api.coalescing import SingleFlight
from meshplan.service.limits import Limits

REMEMBERED_PAGES = 64


class Reports:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self._flights: SingleFlight[tuple[str, str], bytes] = SingleFlight()
        self._pages: OrderedDict[tuple[str, str], bytes] = OrderedDict()

    async def page(self, project: str, plan_id: str, title: str, content: bytes) -> bytes:
        key = (project, plan_id)
        self._pages[key] = page = self._pages.pop(key, None) or await self._flights.run(
            key, lambda: self._bodies.read_stored(project, partial(_write, title), content)
        )
        if len(self._pages) > REMEMBERED_PAGES:
            self._pages.popitem(last=False)
        return page


def _write(title: str, content: bytes, limits: Limits) -> bytes:
    return report_page(Plan.from_bytes(content), title)
