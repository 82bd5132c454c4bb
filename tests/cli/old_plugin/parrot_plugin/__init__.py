"""A plugin that uses each name of docs/plugins.md as it was at commit 254724c.

It stands for the plugins that users have written. Do not change it to suit newer code.
"""
