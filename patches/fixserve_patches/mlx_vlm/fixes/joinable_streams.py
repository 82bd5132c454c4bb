"""SDKs join a stream's role to "assistantassistant".

Sends the role once.
"""

from fixserve import ModuleFix
from fixserve_patches.shared.joinable_streams import say_each_thing_once

FIX = ModuleFix(__name__, serving=True, reply_hooks=(say_each_thing_once,))
