"""The plugin's parts in the gateway."""

from fixserve.gateway.backend import Backend, Layer


class ParrotBackend(Backend):
    def listens(self):
        return "--worker" not in self.arguments

    def restarts_after(self, status):
        return status != 7


class Perch(Layer):
    added_routes = ("/v1/perch",)
    read_routes = ("/v1/models",)

    async def edit_read(self, headers, reply):
        return {**reply, "data": [{"id": "polly"}]}
