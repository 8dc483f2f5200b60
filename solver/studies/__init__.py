"""Series of solves: the frontier, what would fit, and the search over set-ups.

Each is a `study.Study`, which only says which request comes next. `study.run_study` runs any of
them in this process, and `service.api.studies` runs any of them as jobs.
"""
