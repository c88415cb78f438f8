"""OTLP receivers on loopback, over HTTP and gRPC. They decode what they get with the protocol's own definitions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from pinfold.api.server import in_thread


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.requests = []

    def Export(self, request, context=None):
        self.requests.append(request)
        return messages.ExportTraceServiceResponse()

    @property
    def resources(self):
        return [each for request in self.requests for each in request.resource_spans]

    @property
    def spans(self):
        found = [span for resource in self.resources for scope in resource.scope_spans for span in scope.spans]
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    @contextmanager
    def listening(self, protocol):
        """Gives the endpoint."""
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            service.add_TraceServiceServicer_to_server(self, server)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                server.stop(None)
        else:
            with in_thread(Starlette(routes=[Route("/v1/traces", self._post, methods=["POST"])])) as origin:
                yield origin

    async def _post(self, request):
        response = self.Export(messages.ExportTraceServiceRequest.FromString(await request.body()))
        return Response(response.SerializeToString(), media_type="application/x-protobuf")


def attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
