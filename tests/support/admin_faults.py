"""Answers that the simulator's admin service would not give by itself."""

from unittest.mock import patch

from broker_sim._serving.admin import AdminCall
from broker_sim._serving.http import failure

DENIED = failure(401, "This operation requires super-user access")


def answering(part, answer, method=None):
    """Within its block, `answer()` replies to requests with that `part`, unless it gives None."""
    respond = AdminCall.respond

    def intercept(call):
        is_meant = part in call._request.target and method in (None, call._request.method)
        return (is_meant and answer()) or respond(call)

    return patch.object(AdminCall, "respond", intercept)
