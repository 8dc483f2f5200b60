"""The planning service. `server` starts it, and the database is its only shared state.

A request passes `gate` to a route in `api` or `pages`. `jobs` checks it, and finds or queues its
job in `db`, from where a process of `worker` takes the job and solves it.
"""
