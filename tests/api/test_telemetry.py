import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.runtime.steps import run
from tests.support import VEIL, wait_for
from veil.testing import Call, Fail


@pytest.fixture
def collector():
    """An OTLP endpoint. `spans` is what it has been sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            server.spans += [
                s for r in request.resource_spans for scope in r.scope_spans for s in scope.spans
            ]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def outline(spans, parent=b""):
    children = sorted((s for s in spans if s.parent_span_id == parent), key=lambda s: s.start_time_unix_nano)
    return [(span.name, attribute(span, "error.type"), outline(spans, span.span_id)) for span in children]


def attribute(span, key):
    return next(
        (pair.value.string_value or pair.value.int_value for pair in span.attributes if pair.key == key), None
    )


@pytest.mark.parametrize("content", [False, True])
async def test_a_failover_is_one_trace(chain, collector, content, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")  # a local address goes without
    telemetry = {"endpoint": collector.url, "capture_content": content}
    chain([Call("bash", command="echo plum"), Fail(402, message="plum")], ["A plum."], telemetry=telemetry)
    await run("Say plum")
    step = "chat scripted", None, []
    attempts = [("attempt a", "quota", [step, ("execute_tool bash", None, [])]), ("attempt b", None, [step])]
    assert outline(collector.spans) == [("invoke_agent default", None, attempts)]
    assert sum(attribute(span, "gen_ai.usage.output_tokens") or 0 for span in collector.spans) == 20
    names = [(attribute(s, "gen_ai.provider.name"), attribute(s, "veil.provider")) for s in collector.spans]
    assert {pair for pair in names if pair[1]} == {("openai", "a"), ("openai", "b")}
    assert str(collector.spans).count("plum") == (4 if content else 0)


async def test_the_standard_variables_alone_switch_nothing_on(chain, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    for enabled in None, True:
        chain(["Hi."], telemetry={"enabled": enabled})
        await run()
        assert bool(collector.spans) == bool(enabled)


def test_ctrl_c_still_exports_the_spans(chain, collector, project):
    chain([Call("bash", command="touch began; sleep 100")], telemetry={"endpoint": collector.url})
    with subprocess.Popen([*VEIL, "task", "Go", "--stream-json"], stdout=subprocess.PIPE) as process:
        wait_for((project / "began").exists)
        process.send_signal(signal.SIGINT)
        last = json.loads(process.communicate()[0].splitlines()[-1])
    assert (last["type"], last["task"]["status"]) == ("turn_ended", "interrupted")
    assert {"invoke_agent default", "attempt a", "execute_tool bash"} <= {s.name for s in collector.spans}
