"""An OTLP/HTTP collector on loopback, and a reader of Prometheus's text format."""

import json
import re
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Collector:
    """`answers` holds (status, headers, body) for the next requests. After those, each gets 200."""

    def __init__(self):
        self.requests, self.accepted, self.answers = [], [], deque()
        self.open, self.arrived = threading.Event(), threading.Semaphore(0)
        self.open.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = self.rfile.read(int(self.headers["content-length"]))
                collector.requests.append((self.path, self.headers, sent))
                status, headers, body = collector.answers.popleft() if collector.answers else (200, {}, b"{}")
                if status == 200:
                    collector.accepted.append(sent)
                collector.arrived.release()
                collector.open.wait()
                self.send_response(status)
                for name, value in {**headers, "content-length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.handle_error = lambda request, address: None  # a client may give up on an answer
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.open.set()
        self.server.shutdown()
        self.server.server_close()

    @property
    def spans(self):
        """Each with its attributes beside its fields."""
        batches = [json.loads(body)["resourceSpans"][0]["scopeSpans"][0]["spans"] for body in self.accepted]
        return [
            span | plain({"kvlistValue": {"values": span["attributes"]}}) for each in batches for span in each
        ]

    def named(self, name):
        return [span for span in self.spans if span["name"] == name]

    def tree(self):
        """The name of each span, after those of its ancestors."""
        by_id = {(span["traceId"], span["spanId"]): span for span in self.spans}
        assert len(by_id) == len(self.spans)

        def path(span):
            above = (
                f"{path(by_id[span['traceId'], span['parentSpanId']])} > " if "parentSpanId" in span else ""
            )
            return above + span["name"]

        return sorted(map(path, by_id.values()))


def plain(value):
    [(kind, held)] = value.items() or [(None, None)]
    if kind == "kvlistValue":
        return {pair["key"]: plain(pair["value"]) for pair in held["values"]}
    if kind == "arrayValue":
        return [plain(item) for item in held["values"]]
    return int(held) if kind == "intValue" else held


def total(page, metric, /, **labels):
    """The sum of a metric's samples that have these labels."""
    samples = re.findall(rf"(?m)^{metric}(\{{.*\}})? (\S+)$", page)
    return sum(float(value) for has, value in samples if all(f'{k}="{v}"' in has for k, v in labels.items()))
