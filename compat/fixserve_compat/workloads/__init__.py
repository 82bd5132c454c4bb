"""Requests and inputs that the cases of several servers share."""
