"""Writes the launch of a plan for its runtime, from the plan alone and with no framework.

`planned` reads a plan's set-up, and `shape` its model's. Each runtime has a writer of its own.
"""

from meshplan.adapters.exports.api import export
from meshplan.adapters.exports.launch import Launch, Paste

__all__ = ["Launch", "Paste", "export"]
