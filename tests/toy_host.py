"""Activates fixes for the toy library, in the process of the test."""

from types import SimpleNamespace

import fixserve
from fixserve import Server, hookimpl
from fixserve.host import activation
from fixserve.host.registry import Registry
from fixserve.host.settings import Settings

SERVER = Server(name="toy", distribution="toy", package="toy", oldest="1", newest_tested="2.0")


def plugin(*fixes, servers=()):
    return lambda: SimpleNamespace(
        fixserve_servers=hookimpl(lambda: servers), fixserve_fixes=hookimpl(lambda: fixes)
    )


def start(*fixes, server=SERVER, **settings):
    activation.start(Registry([("toy", plugin(*fixes, servers=[server]))]), Settings(**settings))


def states():
    return {fix["id"]: fix["state"] for fix in fixserve.status()["servers"][0]["fixes"]}
