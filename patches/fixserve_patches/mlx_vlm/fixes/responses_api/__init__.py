"""/v1/responses drops custom tools, and its events lack fields that the SDKs need.

The gateway serves it from chat completions, and leaves to the server only what it alone can do. A
stored response is found only with the key that made it.
"""

from fixserve import ModuleFix

FIX = ModuleFix(__name__, layers=(f"{__name__}.layer:MlxVlmResponses",))
