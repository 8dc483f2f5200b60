"""A plan, or the lack of one, as text; `page` writes one as HTML."""

from meshplan.report.text import cost_of_pins, plain, progress_line, render

__all__ = ["cost_of_pins", "plain", "progress_line", "render"]
