"""A proxy that only copies bytes, on the gateway's kind of event loop. No proxy in Python can cost less."""

import asyncio
import sys


class Side(asyncio.Protocol):
    def __init__(self, other=None):
        self.other = other

    def connection_made(self, transport):
        self.transport = transport
        if self.other is None:
            transport.pause_reading()
            self.joining = asyncio.create_task(self.join())

    async def join(self):
        loop = asyncio.get_running_loop()
        _, self.other = await loop.create_connection(lambda: Side(self), "127.0.0.1", int(sys.argv[2]))
        self.transport.resume_reading()

    def data_received(self, data):
        self.other.transport.write(data)

    def connection_lost(self, _):
        if self.other is not None:
            self.other.transport.close()


async def main():
    server = await asyncio.get_running_loop().create_server(Side, "127.0.0.1", int(sys.argv[1]))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
