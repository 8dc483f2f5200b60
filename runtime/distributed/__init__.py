"""Runs a plan on several ranks: local shards, explicit collectives, and DTensors at the edges."""
