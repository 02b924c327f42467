"""As much of wandb's server as its client, `wandb sweep` and `wandb agent` need, on the loopback interface."""

import contextlib
import gzip
import itertools
import json
import re
from collections import defaultdict

import yaml
from helpers import QuietHandler, serving

_PROJECT = {"name": "normzoo", "entity": {"name": "me"}}


class WandbMock(contextlib.ExitStack):
    """What it receives is kept by run id."""

    def __init__(self, status=200):
        super().__init__()
        self.status = status
        self.configs, self.summaries, self.groups, self.exit_codes = {}, {}, {}, {}
        self.history = defaultdict(list)
        self._sweep, self._waiting = "", []

    def __enter__(self):
        mock = self

        class Handler(QuietHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
                data = mock._answer(self.path, request)
                self.reply(json.dumps({"data": data}).encode(), mock.status, Content_Type="application/json")

        url = self.enter_context(serving(Handler))
        self.environment = {"WANDB_BASE_URL": url, "WANDB_API_KEY": "k" * 40}
        return self

    def _answer(self, path, request):
        if path.endswith("/file_stream"):
            return self._stream(path.split("/")[-2], request)
        operation, variables = re.search(r"(?:query|mutation) (\w+)", request["query"])[1], request.get("variables")
        if operation == "UpsertSweep":
            self._start_sweep(variables["config"])
            return {"upsertSweep": {"sweep": {"name": "sweep1", "project": _PROJECT}, "configValidationWarnings": []}}
        if operation == "SweepWithRuns":
            return {"project": {"sweep": {"name": "sweep1", "config": self._sweep, "runs": {"edges": []}}}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent1"}}}
        if operation == "Heartbeat":
            return {"agentHeartbeat": {"agent": {"id": "agent1"}, "commands": json.dumps(self._commands(variables))}}
        if operation == "UpsertBucket":
            return self._upsert_run(variables)
        if operation == "RunResumeStatus" and self.history.get(variables["name"]):
            return {"model": _PROJECT | {"bucket": self._resume_status(variables["name"])}}
        if operation == "ArtifactType":
            return {"project": None}
        if operation == "CreateArtifact":  # a table is one; as it is committed already, nothing is uploaded
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": {}}}}
        viewer = {"id": "1", "entity": "me", "username": "me"}
        files = {"runID": "1", "uploadHeaders": [], "files": []}
        return {"viewer": viewer, "model": {"bucket": None}, "createRunFiles": files}

    def _resume_status(self, run):
        history = self.history[run]
        counts = {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
        texts = {"summaryMetrics": self.summaries[run], "historyTail": [json.dumps(history[-1])], "eventsTail": []}
        texts |= {"config": {}, "wandbConfig": {"t": {}}}
        return {"id": run, "name": run, **counts, **{key: json.dumps(value) for key, value in texts.items()}}

    def _start_sweep(self, text):
        self._sweep, sweep = text, yaml.safe_load(text)
        grids = {key: spec.get("values") or [spec["value"]] for key, spec in sweep["parameters"].items()}
        for number, row in enumerate(itertools.product(*grids.values())):
            arguments = {key: {"value": value} for key, value in zip(grids, row, strict=True)}
            self._waiting.append(
                {"type": "run", "run_id": f"run{number}", "program": sweep["program"], "args": arguments}
            )

    def _commands(self, variables):
        if json.loads(variables["runState"]):
            return []
        return [self._waiting.pop(0) if self._waiting else {"type": "exit"}]

    def _upsert_run(self, variables):
        run = variables.get("name") or variables["id"]
        self.groups[run] = variables.get("groupName") or self.groups.get(run)
        if variables.get("config"):
            self.configs[run] = {key: entry["value"] for key, entry in json.loads(variables["config"]).items()}
        return {"upsertBucket": {"bucket": {"id": run, "name": run, "displayName": run, "project": _PROJECT}}}

    def _stream(self, run, request):
        lines = {name: map(json.loads, file["content"]) for name, file in request.get("files", {}).items()}
        self.history[run] += lines.get("wandb-history.jsonl", ())
        for summary in lines.get("wandb-summary.json", ()):
            self.summaries[run] = summary
        if request.get("complete"):
            self.exit_codes[run] = request.get("exitcode", 0)
        return {}
