"""The headers that MCP 2026-07-28 asks of each request on HTTP, which a stdio client knows nothing of."""

from collections.abc import Iterator
from typing import Any

from wake_gateway.protocols import jsontext, mcp
from wake_gateway.transport.stdio.messages import Message, read_params


class RoutingHeaders:
    """Learns from listings which arguments each tool wants repeated in a header, by `x-mcp-header` in its schema."""

    def __init__(self) -> None:
        self._marked: dict[str, list[tuple[tuple[str, ...], str]]] = {}

    def learn(self, listing: Message) -> None:
        for tool in jsontext.objects_in(jsontext.object_at(jsontext.value_of(listing.result)).get("tools")):
            self._marked[str(tool.get("name"))] = list(_marked_in(tool.get("inputSchema"), ()))

    def headers_for(self, request: Message) -> dict[bytes, bytes]:
        """None for an earlier revision."""
        version = jsontext.value_of(read_params(request.params).meta.version)
        if not isinstance(version, str) or request.method is None:
            return {}
        params = jsontext.object_at(jsontext.value_of(request.params))
        name = params.get("taskId" if request.method.startswith("tasks/") else mcp.SUBJECTS.get(request.method, ""))
        values = {"mcp-protocol-version": version, "mcp-method": request.method, "mcp-name": name}
        for path, header in self._marked.get(str(name), ()) if request.method == mcp.TOOLS_CALL else ():
            values[f"mcp-param-{header}"] = jsontext.object_at(params, "arguments", *path[:-1]).get(path[-1])
        return {
            header.encode(): mcp.header_value(value if isinstance(value, str) else str(value).lower())
            for header, value in values.items()
            if isinstance(value, str | int)
        }


def _marked_in(schema: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if path and (header := jsontext.text_at(schema, "x-mcp-header")):
        yield path, header
    for name, inner in jsontext.object_at(schema, "properties").items():
        yield from _marked_in(inner, (*path, name))
