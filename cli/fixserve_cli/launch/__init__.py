"""Goes from a model to a working agent. `command` has the steps, and each other module one."""

# A server that `launch` has started has the path of its log in this variable.
LOG_VARIABLE = "_FIXSERVE_LAUNCH_LOG"
