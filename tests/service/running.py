"""A real `meshplan serve` on loopback, and a real `meshplan worker`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import httpx
import psutil

from meshplan import Client

PATIENCE_S = 120


def eventually(probe):
    """The first true value of `probe`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """A `meshplan` command that keeps running. `place` is a database's URL, or a folder."""

    def __init__(self, words, place, log=None, **settings):
        environment = {f"MESHPLAN_{name.upper()}": str(value) for name, value in settings.items()}
        flag = "--database" if "://" in str(place) else "--data"
        self.place = place
        self.process = subprocess.Popen(
            [sys.executable, "-m", "meshplan.cli", *map(str, [*words, flag, place])],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | environment,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.send_signal(signal.SIGINT)

    def descendants(self, module=""):
        """The live processes under this one whose command line ends in `module`."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (command := process.cmdline()) and command[-1].endswith(module):
                    found.append(process)
        return found

    @contextlib.contextmanager
    def frozen_solver(self):
        """Holds the one solver still, so that its job runs for as long as the test needs."""
        solver = eventually(lambda: self.descendants("process.child"))[0]
        solver.suspend()
        try:
            yield solver
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                solver.resume()


class Server(Command):
    def __init__(self, place, workers=1, port=0, **settings):
        super().__init__(["serve", "--port", port, "--workers", workers], place, **settings)
        self.url = re.search(r"http://\S+", self.process.stdout.readline())[0]
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)
        self.client = Client(self.url, "", transport=httpx.HTTPTransport())

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        super().__exit__(*exception)

    def metric(self, name):
        (value,) = re.findall(rf"^{re.escape(name)} (.*)", self.http.get("/metrics").text, re.M)
        return float(value)

    def submit(self, graph, **fields):
        body = {"graph": graph.model_dump(mode="json"), "devices": "h100:4"} | fields
        return self.client.get_job(self.http.post("/v1/jobs", json=body).json()["id"])

    def await_state(self, job, state):
        eventually(lambda: self.client.get_job(job.id).state == state)

    def await_end(self, job):
        return eventually(lambda: (now := self.client.get_job(job.id, wait_s=5)).ended and now)
