"""A plan, or the lack of one, as text."""

from meshplan.report.text import plain, progress_line, render

__all__ = ["plain", "progress_line", "render"]
