"""Writes a stored plan's report and launch, in the process that reads large bodies."""

from typing import NamedTuple

from meshplan.adapters.exports import Launch, export
from meshplan.report.page import Report, Use, report_of
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Capture
from meshplan.schemas.plan import Plan
from meshplan.service.limits import Limits
from meshplan.simulator.timeline import schedule_of


class Written(NamedTuple):
    """What the pages show of a plan. In place of a launch may stand the reason why it has none."""

    report: Report
    launch: Launch | str


class Naming(NamedTuple):
    """Whose plan it is. Models of one shape share a plan, whose own record is the first one's."""

    title: str
    plan_file: str
    capture_json: str = ""
    launch_query: str = ""


def write_report(naming: Naming, content: bytes, limits: Limits) -> Written:
    plan = Plan.from_bytes(content)
    if plan.capture and naming.capture_json:
        own = Capture.model_validate_json(naming.capture_json)
        origin = {"source": own.source, "config": own.config}
        plan = plan.model_copy(update={"capture": plan.capture.model_copy(update=origin)})
    launch: Launch | str
    try:
        launch = export(plan, plan_file=naming.plan_file)
    except InputError as error:
        launch = str(error)
    address = f"/v1/plans/{plan.summary.plan_id}"
    use = Use(launch, naming.plan_file, address, f"{address}/launch{naming.launch_query}")
    return Written(report_of(plan, naming.title, schedule_of(plan), use), launch)
